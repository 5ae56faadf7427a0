"""RoTTA's BatchNorm: slowly moving statistics, one set for the teacher and one for the student."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

Role = Literal["teacher", "student"]


class RobustNorm(nn.Module):
    """No layer is replaced, so that a subclass keeps what it adds, such as an activation.

    Each layer's input is shifted and scaled so that its stored statistics act as the moving ones.
    """

    def __init__(self, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self._training_role: Role | None = None

    def attach(self, model: nn.Module) -> None:
        for place, layer in _batch_norms(model):
            for role in ("teacher", "student"):
                self.register_buffer(f"{role}_{place}", _stored(layer))
            layer.register_forward_pre_hook(partial(self._restandardise, place))

    def store_in(self, model: nn.Module) -> None:
        """Make the teacher's statistics the stored ones of a plain copy of the model."""
        for place, layer in _batch_norms(model):
            mean, variance = self.get_buffer(f"teacher_{place}")
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)

    @contextmanager
    def training_as(self, role: Role) -> Iterator[None]:
        """Passes move this role's statistics. At any other time they only read the teacher's."""
        self._training_role = role
        try:
            yield
        finally:
            self._training_role = None

    def _restandardise(self, place: int, layer: _BatchNorm, args: tuple[Any, ...]) -> Tensor:
        (input,) = args
        channels = input.float().movedim(1, -1)
        statistics = moving = self.get_buffer(f"{self._training_role or 'teacher'}_{place}")
        if self._training_role:
            variance, mean = torch.var_mean(channels, tuple(range(input.ndim - 1)), correction=0)
            statistics = moving.clone().lerp(torch.stack([mean, variance]), 1 - self.momentum)
            if statistics.isfinite().all():
                moving.copy_(statistics.detach())
        (mean, variance), (stored_mean, stored_variance) = statistics, _stored(layer)
        scale = ((stored_variance + layer.eps) / (variance + layer.eps)).sqrt()
        return torch.addcmul(stored_mean - mean * scale, channels, scale).movedim(-1, 1).to(input)


def _batch_norms(model: nn.Module) -> Iterator[tuple[int, Any]]:
    for place, layer in enumerate(model.modules()):
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None:
            yield place, layer


def _stored(layer: Any) -> Tensor:
    return torch.stack([layer.running_mean, layer.running_var]).float()
