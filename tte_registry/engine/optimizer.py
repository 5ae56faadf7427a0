"""The update of the flat weights, with the anchor and the ensemble's merge in the same launch."""

from typing import NamedTuple

import torch
from torch import Tensor

import tte_kernels
from tte_kernels import AdaptiveMomentum, Backend
from tte_registry.engine.state import State, only_if
from tte_registry.method import SGD, Adam


class Merge(NamedTuple):
    """What the ensemble adds to an update, as keywords of `sgd_merge_`."""

    source: Tensor | None = None
    anchor: float | Tensor = 0.0
    ensemble: Tensor | None = None
    ensemble_momentum: float | Tensor | AdaptiveMomentum | None = None


class FlatSGD:
    def __init__(self, settings: SGD, state: State, weights: Tensor, backend: Backend) -> None:
        self._settings, self._weights, self._backend = settings, weights, backend
        self._velocity = state.zeros("optimizer.velocity", len(weights))

    def step(self, gradient: Tensor, lr: Tensor, gate: Tensor | None, merge: Merge) -> None:
        tte_kernels.sgd_merge_(
            self._weights,
            self._velocity,
            gradient,
            lr,
            self._backend,
            momentum=self._settings.momentum,
            nesterov=self._settings.nesterov,
            gate=gate,
            **merge._asdict(),
        )


class FlatAdam:
    """torch.optim.Adam reads its step count on the host, and cannot be gated on the device."""

    def __init__(self, settings: Adam, state: State, weights: Tensor, backend: Backend) -> None:
        self._settings, self._weights, self._backend = settings, weights, backend
        self._mean = state.zeros("optimizer.mean", len(weights))
        self._square = state.zeros("optimizer.square", len(weights))
        self._count = state.zeros("optimizer.count", dtype=torch.float64)

    def step(self, gradient: Tensor, lr: Tensor, gate: Tensor | None, merge: Merge) -> None:
        first, second = self._settings.betas
        with only_if(gate, [self._weights, self._mean, self._square, self._count]):
            self._count += 1
            self._mean.lerp_(gradient, 1 - first)
            self._square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
            spread = (self._square / (1 - second**self._count)).sqrt_().add_(self._settings.eps)
            self._weights.addcdiv_(self._mean, spread.mul_((1 - first**self._count) / lr), value=-1)
            if merge.source is not None:
                self._weights.lerp_(merge.source, merge.anchor)
        if merge.ensemble is not None and merge.ensemble_momentum is not None:
            tte_kernels.ema_merge_(
                merge.ensemble, self._weights, merge.ensemble_momentum, self._backend, gate=gate
            )


def flat_optimizer(
    settings: SGD | Adam, state: State, weights: Tensor, backend: Backend
) -> FlatSGD | FlatAdam:
    if isinstance(settings, SGD):
        return FlatSGD(settings, state, weights, backend)
    return FlatAdam(settings, state, weights, backend)
