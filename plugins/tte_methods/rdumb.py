from torch import Tensor

import tte_registry as tte
from tte_methods.eta import ETA
from tte_methods.parts import options


class RDumb(ETA):
    """ETA that starts again from the source model at a fixed interval of batches."""

    citation = "Press, Schneider, Kümmerer and Bethge, NeurIPS 2023"

    def __init__(
        self,
        reset_interval: int = 1000,
        entropy_margin: float = 0.4,
        weight_margin: float | None = None,
        redundancy_margin: float | None = None,
    ) -> None:
        super().__init__(entropy_margin, weight_margin, redundancy_margin)
        self.reset_interval = options.count("reset_interval", reset_interval)

    @tte.hookimpl
    def tte_reset(self, step: tte.Step) -> Tensor:
        return (step.index + 1) % self.reset_interval == 0
