"""The bias vector: a moving average of the mean logits."""

import torch
from torch import Tensor

from tte_kernels._common import (
    average_,
    check_average,
    check_fraction,
    check_gate,
    check_logits,
    check_tensor,
    flatten_spatial,
    split_scalar,
    zero_ruled_out,
)
from tte_kernels.backend import Backend, resolve_backend


@torch.no_grad()
def update_bias_(
    bias: Tensor,
    logits: Tensor,
    momentum: float | Tensor,
    backend: Backend = "auto",
    *,
    mask: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """bias ← momentum·bias + (1 − momentum)·(mean of the rows of `logits`). Returns `bias`.

    `logits` is [B, K] or [B, K, *spatial]. Only the rows where the bool `mask` ([B] or
    [B, *spatial]) holds count, and the others may hold NaN. With no rows, or a false 0-d
    `gate`, no bit of `bias` changes.
    """
    device = logits.device
    check_logits("logits", logits, bias)
    check_average("bias", bias)
    check_fraction("momentum", momentum, device)
    check_gate(gate, device)
    if mask is not None:
        check_tensor("mask", mask, (logits.shape[0], *logits.shape[2:]), device, torch.bool)
    fused = resolve_backend(backend, device) == "triton"
    if logits.numel() == 0:
        return bias
    if fused:
        mask = None if mask is None else flatten_spatial(mask, 1)
        _update_triton(bias, flatten_spatial(logits), mask, *split_scalar(momentum), gate)
    else:
        _update_torch(bias, logits, mask, momentum, gate)
    return bias


def _update_torch(
    bias: Tensor, logits: Tensor, mask: Tensor | None, momentum: float | Tensor, gate: Tensor | None
) -> None:
    values, row_axes = zero_ruled_out(logits), (0, *range(2, logits.ndim))
    if mask is None:
        mean = values.mean(row_axes)
    else:
        mean = values.masked_fill_(~mask.unsqueeze(1), 0).sum(row_axes) / mask.sum()
        gate = mask.any() if gate is None else gate & mask.any()
    average_(bias, mean, momentum, gate)


@torch.library.custom_op("tte_kernels::update_bias_", mutates_args=("bias",))
def _update_triton(
    bias: Tensor,
    logits: Tensor,
    mask: Tensor | None,
    momentum: float,
    momentum_tensor: Tensor | None,
    gate: Tensor | None,
) -> None:
    from tte_kernels import bias_triton

    bias_triton.update(bias, logits, mask, momentum, momentum_tensor, gate)
