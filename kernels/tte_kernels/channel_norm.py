"""GroupNorm and BatchNorm, with the residual add and the ReLU that come after them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tte_kernels import channel_norm_fused as fused
from tte_kernels._common import check_fraction, check_tensor
from tte_kernels._norm import (
    check_activation,
    check_samples,
    checked_parameters,
    dense,
    is_channels_last,
    is_native,
    learns,
    native_input,
    parameter_shape,
    sample_count,
    scale_and_shift,
    wide_dtype,
    widen,
)
from tte_kernels._norm_fused import can_fuse
from tte_kernels.backend import Backend
from tte_kernels.channel_norm_fused import Blend


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    backend: Backend = "auto",
    *,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """relu(GroupNorm(x) + residual), in the type and layout of x, which is [N, C, *spatial].

    `weight` and `bias` are [C], or [B, C] to give each of B samples its own.
    """
    check_activation(x, residual, 2)
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"groups must divide the {x.shape[1]} channels, and {groups} does not.")
    weight, bias = checked_parameters(x, x.shape[1], weight, bias)
    group = x.shape[1] // groups
    if can_fuse(backend, x) and fused.fits(x, group):
        return fused.normalise(x, len(x), group, Blend(), weight, bias, eps, residual, relu)[0]
    return _finish(_group_norm_torch(x, groups, weight, bias, eps), x, residual, relu)


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    backend: Backend = "auto",
    *,
    stored: tuple[Tensor, Tensor] | None,
    share: float | Tensor = 0.0,
    as_prior: bool = False,
    rows: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """relu(BatchNorm(x) + residual), and the mean and variance that it used, in fp32.

    Those blend the `stored` mean and variance with the batch's `moments` over `rows`. The batch
    has `share` of the blend, or all of it if nothing is stored. `as_prior` blends as Schneider
    et al. do, with the unbiased variance and no gradient through the batch's statistics; it
    has no effect when the share is the number 1.

    `weight` and `bias` are [C], or [B, C] to give each of B samples its own.
    """
    check_activation(x, residual, 2)
    check_fraction("share", share, x.device)
    _check_rows(rows, x)
    weight, bias = checked_parameters(x, x.shape[1], weight, bias)
    if stored is not None:
        for name, tensor in zip(("the stored mean", "the stored variance"), stored, strict=True):
            check_tensor(name, tensor, x.shape[1:2], x.device)
        stored = stored[0].detach().to(wide_dtype(x)), stored[1].detach().to(wide_dtype(x))
    whole = stored is None or (not isinstance(share, Tensor) and share == 1)
    blend = Blend(rows=rows) if whole else Blend(stored, share, as_prior, rows)
    sets = sample_count(parameter_shape(weight, bias))
    if can_fuse(backend, x) and fused.fits(x, 1) and (blend.frozen or sets == 1):
        y, used = fused.normalise(x, sets, 1, blend, weight, bias, eps, residual, relu)
        mean, variance = stored if stored and blend.frozen else used[:2, 0]
    else:
        y, mean, variance = _batch_norm_torch(x, weight, bias, eps, blend)
        y = _finish(y, x, residual, relu)
    return y, mean.float(), variance.float()


@torch.no_grad()
def moments(x: Tensor, backend: Backend = "auto", *, rows: Tensor | None = None) -> Tensor:
    """[2, C] in fp32: each channel's mean and biased variance, over space and the rows that count.

    `rows` is bool [B]. The other rows may hold NaN. With no rows, both are 0.
    """
    check_activation(x, None, 2)
    _check_rows(rows, x)
    if can_fuse(backend, x) and fused.fits(x, 1):
        return fused.moments(x, rows).float()
    return torch.stack(_moments_torch(x, rows, unbiased=False)).float()


def _check_rows(rows: Tensor | None, x: Tensor) -> None:
    if rows is not None:
        check_tensor("rows", rows, (rows.numel(),), x.device, torch.bool)
        check_samples("rows", len(rows), x)


def _finish(y: Tensor, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    if residual is not None:
        y = y + residual
    y = y.to(x.dtype)
    y = dense(y, is_channels_last(x))  # CUDA's group norm forgets channels-last
    return y.relu_() if relu else y


def _group_norm_torch(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    # On a CPU, torch 2.11 crashes in a channels-last backward pass that has no gradient for x.
    crashes = x.is_cpu and not x.is_contiguous() and learns(weight, bias) and not learns(x)
    if crashes or not is_native(weight, bias):
        return scale_and_shift(_group_norm_torch(x, groups, None, None, eps), weight, bias, 1)
    return torch.group_norm(native_input(x, weight), groups, weight, bias, eps)


def _batch_norm_torch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, blend: Blend
) -> tuple[Tensor, Tensor, Tensor]:
    if not is_native(weight, bias):
        y, *used = _batch_norm_torch(widen(x), None, None, eps, blend)
        return scale_and_shift(y, weight, bias, 1), used[0], used[1]
    stored, share, as_prior, rows = blend
    values = x.numel() // x.shape[1]
    if stored is None and rows is None and values > 1:
        mean, variance = (x.new_zeros(x.shape[1], dtype=wide_dtype(x)) for _ in range(2))
        y = F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=1.0, eps=eps)
        return y, mean, variance * (1 - 1 / values)

    if stored is not None and blend.frozen:
        mean, variance = stored
    else:
        x = widen(x) if learns(x) and not as_prior else x  # to round its gradient once
        mean, variance = _moments_torch(x.detach() if as_prior else x, rows, unbiased=as_prior)
        if stored is not None:
            share = share.to(mean.dtype) if isinstance(share, Tensor) else share
            mean, variance = stored[0].lerp(mean, share), stored[1].lerp(variance, share)
    if mean.requires_grad:
        # The library's fused kernel takes constant statistics. Their gradient goes by way of a
        # weight and a bias whose values stay as they were.
        r = (variance + eps).rsqrt()
        scale = r if weight is None else r * weight
        bias = (mean.detach() - mean) * scale + (0 if bias is None else bias)
        weight = scale / r.detach()
    mean, variance = mean.detach(), variance.detach()
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps), mean, variance


class _RowMoments(torch.autograd.Function):
    """The mean and variance along the last of three axes, with a short backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.mean(2)  # On a CPU `var_mean` is several times slower than these passes.
        ctx.save_for_backward(x, mean)
        return mean, F.mse_loss(x, mean.unsqueeze(2).expand_as(x), reduction="none").mean(2)

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        shift, slope = (t.unsqueeze(2) / x.shape[2] for t in (of_mean, 2 * of_variance))
        return (x - mean.unsqueeze(2)).mul_(slope).add_(shift)


def _moments_torch(x: Tensor, rows: Tensor | None, unbiased: bool) -> tuple[Tensor, Tensor]:
    """Pool the rows' own moments, so that the mask never touches a tensor of x's size."""
    x = widen(x).flatten(2) if x.ndim > 2 else widen(x).unsqueeze(2)
    row_mean, row_variance = _RowMoments.apply(x)
    counted = x.new_ones(len(x), 1, dtype=torch.bool)
    if rows is not None:
        counted = rows.unsqueeze(1).expand(-1, len(x) // max(len(rows), 1)).reshape(-1, 1)
    count = counted.sum().clamp_min(1)
    mean = row_mean.where(counted, 0).sum(0) / count
    variance = (row_variance + (row_mean - mean).square()).where(counted, 0).sum(0) / count
    if unbiased:
        values = count * x.shape[2]
        variance = variance * values / (values - 1).clamp_min(1)
    return mean, variance
