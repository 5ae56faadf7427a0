from torch import Tensor

import tte_registry as tte


class SHOT(tte.Method):
    """Information maximisation: each prediction is to be sure, and the batch's to be diverse."""

    citation = "Liang, Hu and Feng, ICML 2020"

    @tte.hookimpl
    def tte_loss(self, step: tte.Step) -> Tensor:
        return step.entropy

    @tte.hookimpl
    def tte_batch_loss(self, step: tte.Step) -> Tensor:
        marginal = step.mean(step.probs)
        return (marginal * (marginal + 1e-5).log()).sum()
