"""The ensemble's merge with the adapter, alone or fused with the adapter's SGD step."""

from typing import NamedTuple

import torch
from torch import Tensor

from tte_kernels._common import (
    assign_,
    average_,
    check_average,
    check_fraction,
    check_gate,
    check_tensor,
    split_scalar,
)
from tte_kernels.backend import Backend, resolve_backend


class AdaptiveMomentum(NamedTuple):
    """TTE's ensemble momentum, evaluated on the device as part of the merge.

    It is seen / ramp_samples during the ramp, and exp(−max(divergence, 0) / temperature) after
    it, each times `peak`.
    """

    divergence: Tensor  # 0-d fp32: the step's mean KL
    seen: Tensor  # 0-d int64: samples before this batch
    peak: float
    ramp_samples: int  # 0 for no ramp
    temperature: float  # inf for a constant momentum
    out: Tensor  # 0-d fp32, with memory of its own: gets the momentum if the gate is open


Momentum = float | Tensor | AdaptiveMomentum


@torch.no_grad()
def ema_merge_(
    ensemble: Tensor,
    adapter: Tensor,
    momentum: Momentum,
    backend: Backend = "auto",
    *,
    gate: Tensor | None = None,
) -> Tensor:
    """ensemble ← momentum·ensemble + (1 − momentum)·adapter. Returns `ensemble`.

    `ensemble` is fp32, and `adapter` is any float tensor of its shape. With a false 0-d `gate`,
    no bit changes.
    """
    device = ensemble.device
    check_average("ensemble", ensemble)
    check_tensor("adapter", adapter, ensemble.shape, device)
    _check_momentum("momentum", momentum, device)
    check_gate(gate, device)
    if resolve_backend(backend, device) == "torch":
        _merge_torch(ensemble, adapter, momentum, gate)
        return ensemble
    packed = ensemble.contiguous()
    _merge_triton(packed, adapter.contiguous(), gate, *_split_momentum(momentum))
    return ensemble if ensemble.is_contiguous() else ensemble.copy_(packed)


@torch.no_grad()
def sgd_merge_(
    weights: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    lr: float | Tensor,
    backend: Backend = "auto",
    *,
    momentum: float = 0.9,
    nesterov: bool = False,
    gate: Tensor | None = None,
    source: Tensor | None = None,
    anchor: float | Tensor = 0.0,
    ensemble: Tensor | None = None,
    ensemble_momentum: Momentum | None = None,
) -> Tensor:
    """Update flat fp32 vectors in place, in one launch. Returns `weights`.

    1. `torch.optim.SGD`'s step on `weights` and `velocity`, which starts at 0.
    2. With a `source`: weights += anchor·(source − weights).
    3. With an `ensemble`: `ema_merge_(ensemble, weights, ensemble_momentum)`.

    With a false 0-d `gate`, no bit changes, even if the gradient is NaN.
    """
    device = weights.device
    _check_vectors(weights, velocity=velocity, gradient=gradient, source=source, ensemble=ensemble)
    if isinstance(lr, Tensor):
        check_tensor("lr", lr, (), device)
    elif not lr >= 0:
        raise ValueError(f"lr must be at least 0, not {lr}.")
    check_fraction("momentum", momentum, device)
    check_fraction("anchor", anchor, device)
    check_gate(gate, device)
    if (ensemble is None) != (ensemble_momentum is None):
        raise ValueError("Give both ensemble and ensemble_momentum, or neither.")
    if ensemble_momentum is None:
        ensemble_momentum = 1.0
    _check_momentum("ensemble_momentum", ensemble_momentum, device)

    if resolve_backend(backend, device) == "triton":
        sgd = (weights, velocity, gradient, *split_scalar(lr), float(momentum), nesterov)
        pull = (source, *split_scalar(anchor))
        _sgd_merge_triton(*sgd, *pull, ensemble, gate, *_split_momentum(ensemble_momentum))
        return weights

    new_velocity = gradient.add(velocity, alpha=momentum)
    direction = gradient.add(new_velocity, alpha=momentum) if nesterov else new_velocity
    new_weights = weights - lr * direction
    if source is not None:
        new_weights.lerp_(source, anchor.float() if isinstance(anchor, Tensor) else anchor)
    assign_(velocity, new_velocity, gate)
    assign_(weights, new_weights, gate)
    if ensemble is not None:
        _merge_torch(ensemble, weights, ensemble_momentum, gate)
    return weights


def _merge_torch(
    ensemble: Tensor, adapter: Tensor, momentum: Momentum, gate: Tensor | None
) -> None:
    if isinstance(momentum, AdaptiveMomentum):
        divergence, seen, peak, ramp_samples, temperature, out = momentum
        share = (divergence.relu() / -temperature).exp()
        if ramp_samples:
            share = torch.where(seen < ramp_samples, seen / ramp_samples, share)
        momentum = peak * share
        assign_(out, momentum, gate)
    average_(ensemble, adapter, momentum, gate)


def _check_vectors(weights: Tensor, **others: Tensor | None) -> None:
    for name, vector in {"weights": weights, **others}.items():
        if vector is not None:
            check_tensor(name, vector, (weights.numel(),), weights.device, torch.float32)
            if not vector.is_contiguous():
                raise ValueError(f"{name} must be contiguous, not of stride {vector.stride(0)}.")


def _check_momentum(name: str, momentum: Momentum, device: torch.device) -> None:
    if not isinstance(momentum, AdaptiveMomentum):
        check_fraction(name, momentum, device)
        return
    check_tensor("divergence", momentum.divergence, (), device, torch.float32)
    check_tensor("seen", momentum.seen, (), device, torch.int64)
    check_tensor("out", momentum.out, (), device, torch.float32)
    check_fraction("peak", momentum.peak, device)
    if momentum.ramp_samples < 0:
        raise ValueError(f"ramp_samples must be at least 0, not {momentum.ramp_samples}.")
    if not momentum.temperature > 0:
        raise ValueError(f"temperature must be above 0, not {momentum.temperature}.")
    if momentum.out is momentum.divergence:  # one program would write what the others read
        raise ValueError("out and divergence must be different tensors.")


def _split_momentum(momentum: Momentum) -> tuple:
    """The last seven arguments of both operators."""
    if not isinstance(momentum, AdaptiveMomentum):
        return *split_scalar(momentum), None, None, 0, 1.0, None
    divergence, seen, peak, ramp_samples, temperature, out = momentum
    return float(peak), None, divergence, seen, int(ramp_samples), float(temperature), out


@torch.library.custom_op("tte_kernels::ema_merge_", mutates_args=("ensemble", "out"))
def _merge_triton(
    ensemble: Tensor,
    adapter: Tensor,
    gate: Tensor | None,
    peak: float,
    peak_tensor: Tensor | None,
    divergence: Tensor | None,
    seen: Tensor | None,
    ramp_samples: int,
    temperature: float,
    out: Tensor | None,
) -> None:
    from tte_kernels import merge_triton

    schedule = (1 - peak, peak_tensor, divergence, seen, ramp_samples, temperature, out)
    merge_triton.update(adapter, ensemble, gate, schedule, merge_triton.NO_SGD)


@torch.library.custom_op(
    "tte_kernels::sgd_merge_", mutates_args=("weights", "velocity", "ensemble", "out")
)
def _sgd_merge_triton(
    weights: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    lr: float,
    lr_tensor: Tensor | None,
    momentum: float,
    nesterov: bool,
    source: Tensor | None,
    anchor: float,
    anchor_tensor: Tensor | None,
    ensemble: Tensor | None,
    gate: Tensor | None,
    peak: float,
    peak_tensor: Tensor | None,
    divergence: Tensor | None,
    seen: Tensor | None,
    ramp_samples: int,
    temperature: float,
    out: Tensor | None,
) -> None:
    from tte_kernels import merge_triton

    schedule = (1 - peak, peak_tensor, divergence, seen, ramp_samples, temperature, out)
    sgd = (velocity, gradient, lr, lr_tensor, momentum, nesterov, source, anchor, anchor_tensor)
    merge_triton.update(weights, ensemble, gate, schedule, sgd)
