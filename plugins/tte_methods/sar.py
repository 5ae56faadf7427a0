import torch
from torch import Tensor

import tte_registry as tte


class SAR(tte.Method):
    """Sharpness-aware entropy minimisation on reliable samples, with recovery from collapse."""

    citation = "Niu, Wu, Zhang, Wen, Chen, Zhao and Tan, ICLR 2023"
    entropy_average: Tensor

    def __init__(
        self, entropy_margin: float = 0.4, radius: float = 0.05, recovery_threshold: float = 0.2
    ) -> None:
        super().__init__()
        self.entropy_margin = entropy_margin
        self.radius = radius
        self.recovery_threshold = recovery_threshold
        self.register_buffer("entropy_average", torch.tensor(torch.inf))  # inf: no value yet

    @tte.hookimpl
    def tte_parameters(self, layers: tte.Layers) -> tuple[str, ...]:
        return layers.lower_norm

    @tte.hookimpl
    def tte_optimizer(self) -> tte.SGD:
        return tte.SGD(double_at_batch_one=True)

    @tte.hookimpl
    def tte_select(self, step: tte.Step) -> Tensor:
        return step.entropy < self.entropy_margin * step.max_entropy

    @tte.hookimpl
    def tte_loss(self, step: tte.Step) -> Tensor:
        return step.entropy

    @tte.hookimpl
    def tte_refine(self, step: tte.Step) -> tte.Step:
        """Take the gradient at the worst point within `radius` of the weights."""
        ascent = step.gradient()
        worst = step.weights + self.radius * ascent / (ascent.norm() + 1e-12)
        return step.forward(weights=worst, grad=True)

    @tte.hookimpl
    def tte_update(self, step: tte.Step) -> None:
        entropy, average = step.mean(step.entropy), self.entropy_average
        average.copy_(torch.where(average.isinf(), entropy, 0.9 * average + 0.1 * entropy))

    @tte.hookimpl
    def tte_reset(self) -> Tensor:
        return self.entropy_average < self.recovery_threshold
