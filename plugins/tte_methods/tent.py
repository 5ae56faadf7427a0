from torch import Tensor

import tte_registry as tte


class Tent(tte.Method):
    """Entropy minimisation on every sample."""

    citation = "Wang, Shelhamer, Liu, Olshausen and Darrell, ICLR 2021"

    @tte.hookimpl
    def tte_loss(self, step: tte.Step) -> Tensor:
        return step.entropy
