from torch import Tensor

import tte_registry as tte

# With more, a run of one class teaches the adapter that class. With less, it is unlearnt.
ENTROPY_WEIGHT = 0.3


class Auto(tte.Method):
    """The default: TTE's de-biased distillation and a little entropy, on the surest samples.

    With Adam the size of a step does not depend on the gradient's, which differs widely by model.
    """

    default_budget = 1.5
    ensemble_dropout = 0.0
    gentle = True
    choosy = True

    @tte.hookimpl
    def tte_parameters(self, layers: tte.Layers) -> tuple[str, ...]:
        return layers.lower_norm

    @tte.hookimpl
    def tte_optimizer(self, layers: tte.Layers) -> tte.Adam:
        return tte.Adam(lr=0.004 if layers.attention else 0.0015, batch_size=8, betas=(0.8, 0.99))

    @tte.hookimpl
    def tte_loss(self, step: tte.Step) -> Tensor:
        return ENTROPY_WEIGHT * step.entropy
