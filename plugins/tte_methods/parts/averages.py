"""Moving averages: of a statistic, of the loss that signals a collapse, and of the weights."""

import torch
from torch import Tensor, nn

import tte_registry as tte
from tte_kernels import ema_merge_
from tte_methods.parts import options


class MovingAverage(nn.Module):
    """It starts at its first value, and is 0 until then."""

    value: Tensor
    started: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros(shape))
        self.register_buffer("started", torch.tensor(False))

    def update(self, latest: Tensor) -> None:
        self.value.lerp_(latest, torch.where(self.started, 0.1, 1.0))
        self.started.fill_(True)


class Recovery(MovingAverage):
    """SAR's sign of a collapse: the loss has stayed too low to be true."""

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = options.number("recovery_threshold", threshold)

    def is_due(self) -> Tensor:
        return self.started & (self.value < self.threshold)


class Teacher(nn.Module):
    """A slow average of the adapted weights, which predicts in their place."""

    weights: Tensor

    def __init__(self, momentum: float) -> None:
        super().__init__()
        self.momentum = options.fraction("teacher_momentum", momentum)

    def set_up(self, setup: tte.Setup) -> None:
        self.register_buffer("weights", setup.source_weights)

    def follow(self, student: Tensor) -> None:
        ema_merge_(self.weights, student, self.momentum)
