"""The launches that GroupNorm and BatchNorm share, and their gradient.

Both take statistics over a set of rows and a group of channels. In GroupNorm each row is a set.
In BatchNorm the batch is one set, and each channel is a group. With m and v the moments of the
M values that count, and s their share:

    μ = lerp(stored mean, m, s)     r = 1/√(lerp(stored variance, v, s) + ε)     n = (x − μ)·r
    y = relu(n·w + b + residual)    g = the upstream gradient where y > 0
    ∂residual = g                   ∂w = Σ g·n                                   ∂b = Σ g
    ∂x = r·(g·w − [counts]·(s/M)·(Σ g·w + (x − m)·r·Σ g·w·n))

Without a gradient through the statistics ∂x is r·g·w, and the backward pass reads its inputs once.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tte_kernels._common import split_scalar
from tte_kernels._norm import dense, is_channels_last, parameter_shape, sample_count
from tte_kernels._norm_fused import (
    cdiv,
    chunk_count,
    interpreted_tile,
    one_launch,
    parameter_gradients,
    power_of_2,
    tile_length,
    unit_stride,
    wide_result,
)

ADJACENT_CHANNELS = 32  # of a channels-last tile: 64 bytes in bf16
INTERPRETED_CHANNELS = 128  # the interpreter runs programs one by one, so it gets fewer
MAX_GROUP = 1024
MAX_POSITIONS = 2**30  # they are counted in 32 bits, as they must be divided
PROGRAMS = 528  # four for each of an H100's processors
MAX_CHUNKS = 128  # every program of the next launch reads all of its channels' partial sums


class Tiling:
    """Cuts x, seen as [sets, positions, C], into strips of whole groups, and those into tiles."""

    def __init__(self, x: Tensor, sets: int, group: int) -> None:
        self.sets, self.group, self.channels = sets, group, x.shape[1]
        self.positions = x.numel() // (sets * self.channels)
        # How many positions lie side by side in memory, which is also a channel's stride.
        self.run = 1 if is_channels_last(x) else x.numel() // (len(x) * self.channels)
        adjacent = ADJACENT_CHANNELS if self.run == 1 else 1
        if interpreted_tile(x):
            adjacent = INTERPRETED_CHANNELS if group == 1 else ADJACENT_CHANNELS
        self.block_width = power_of_2(max(group, min(adjacent, self.channels)))
        self.width = self.block_width // group * group
        self.block_length = tile_length(x, self.positions, self.block_width)
        self.strips = sets * cdiv(self.channels, self.width)
        tiles = cdiv(self.positions, self.block_length)
        # A strip is split into `spread` chunks, or into `chunks` if each leaves partial sums.
        self.spread = min(tiles, max(PROGRAMS // self.strips, 2))
        self.max_chunks = min(MAX_CHUNKS, self.block_length)
        self.chunks = chunk_count(tiles, min(self.spread, self.max_chunks))


class Blend(NamedTuple):
    """Where the statistics come from. The default is x alone."""

    stored: tuple[Tensor, Tensor] | None = None
    share: float | Tensor = 1.0
    as_prior: bool = False
    rows: Tensor | None = None

    @property
    def frozen(self) -> bool:
        return not isinstance(self.share, Tensor) and self.share == 0


def fits(x: Tensor, group: int) -> bool:
    return group <= MAX_GROUP and x.numel() // x.shape[1] <= MAX_POSITIONS


def normalise(
    x: Tensor,
    sets: int,
    group: int,
    blend: Blend,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    """y, and the statistics: [4, sets, C] of μ, the variance, m and s/M, or empty if frozen."""
    channels_last = is_channels_last(x)
    x = dense(x, channels_last)
    residual = None if residual is None else dense(residual, channels_last)
    share, share_tensor = split_scalar(blend.share)
    rows = None if blend.frozen else unit_stride(blend.rows)
    partials = None if blend.frozen else _measure(x.detach(), rows, sets, group)
    return _channel_norm(
        *(x, residual, *map(unit_stride, (weight, bias, *(blend.stored or (None, None))))),
        *(rows, partials, share, share_tensor, blend.as_prior, blend.frozen),
        *(sets, group, eps, relu),
    )


def moments(x: Tensor, rows: Tensor | None) -> Tensor:
    """[2, C]: the mean and the biased variance."""
    return _pool_moments(_partial_moments(dense(x, is_channels_last(x)), unit_stride(rows), 1, 1))


def branch(y: Tensor) -> Tensor:
    """y, for one of two layers that read it. Anything but a fused norm's result is left alone.

    The norm's backward kernel then adds the two gradients as it reads them, which saves autograd
    a launch and two passes. So a gradient that is taken at y itself lacks this reader's part.
    """
    return _Branch.apply(y) if getattr(y.grad_fn, "takes_branch", False) else y


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.norm = y.grad_fn
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor | None:
        if ctx.norm.of_branch is not None:  # The kernel has room for one.
            return gradient
        ctx.norm.of_branch = gradient
        return None


def _measure(x: Tensor, rows: Tensor | None, sets: int, group: int) -> Tensor | None:
    """A small input is measured by the launch that normalises it."""
    return _partial_moments(x, rows, sets, group) if Tiling(x, sets, group).chunks > 1 else None


@one_launch("channel_norm_triton")
def _partial_moments(x: Tensor, rows: Tensor | None, sets: int, group: int) -> Tensor:
    """Each chunk's count, mean, and sum of squared deviations."""
    return wide_result(x, sets, Tiling(x, sets, group).chunks, 3, x.shape[1])


@one_launch("channel_norm_triton")
def _pool_moments(partials: Tensor) -> Tensor:
    return wide_result(partials, 2, partials.shape[-1])


@one_launch("channel_norm_triton")
def _channel_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    stored_mean: Tensor | None,
    stored_variance: Tensor | None,
    rows: Tensor | None,
    partials: Tensor | None,
    share: float,
    share_tensor: Tensor | None,
    as_prior: bool,
    frozen: bool,
    sets: int,
    group: int,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), wide_result(x, 4, sets, x.shape[1], wanted=not frozen)


@one_launch("channel_norm_backward_triton")
def _channel_norm_backward(
    upstream: Tensor,
    of_branch: Tensor | None,
    x: Tensor | None,
    y: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    sets: int,
    group: int,
    eps: float,
    relu: bool,
    for_x: bool,
    for_residual: bool,
    for_sums: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """r·g·w, g, and each chunk's Σ g·n and Σ g. The ReLU is read from y, or else redone from x."""
    direct, g = (
        torch.empty_like(upstream) if wanted else upstream.new_empty(0)
        for wanted in (for_x, for_residual)
    )
    chunks = Tiling(upstream, sets, group).chunks
    return direct, g, wide_result(upstream, sets, chunks, 2, upstream.shape[1], wanted=for_sums)


@one_launch("channel_norm_backward_triton")
def _through_statistics(
    upstream: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    partials: Tensor,
    rows: Tensor | None,
    sets: int,
    group: int,
    eps: float,
    relu: bool,
    for_parameters: bool,
) -> tuple[Tensor, Tensor]:
    """∂x, and the partial sums added up for each set of parameters."""
    samples = sample_count(parameter_shape(weight, bias))
    return torch.empty_like(x), wide_result(x, samples, 1, 2, x.shape[1], wanted=for_parameters)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, bias, mean, variance, rows, _, _, _, as_prior, frozen = inputs[:12]
    ctx.sets, ctx.group, ctx.eps, ctx.relu = inputs[12:]
    y, statistics = output
    ctx.through = ctx.needs_input_grad[0] and not (frozen or as_prior)
    ctx.sums = ctx.through or any(ctx.needs_input_grad[2:4])
    ctx.channels_last = is_channels_last(x)
    ctx.takes_branch, ctx.of_branch = ctx.group <= ADJACENT_CHANNELS, None  # wider ones would spill
    # The ReLU is redone from x if that is read anyway, and no residual came between.
    needs_y = ctx.relu and (residual is not None or not ctx.sums)
    mean, variance = (mean, variance) if frozen else statistics[:2]
    activations = x if ctx.sums else None, y if needs_y else None
    ctx.save_for_backward(*activations, weight, bias, mean, variance, statistics, rows)
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    given = [dense(g, ctx.channels_last) for g in (upstream, ctx.of_branch) if g is not None]
    ctx.of_branch = None
    if not given:
        return (None,) * 16
    upstream, of_branch = given if len(given) == 2 else (given[0], None)
    x, y, weight, bias, mean, variance, statistics, rows = ctx.saved_tensors
    (for_x, for_residual), parameters = ctx.needs_input_grad[:2], ctx.needs_input_grad[2:4]
    settings, shape = (ctx.sets, ctx.group, ctx.eps), parameter_shape(weight, bias)
    keep_g = (y is not None or of_branch is not None) and (for_residual or ctx.through)
    if not (for_x or keep_g or ctx.sums):
        return None, upstream, *[None] * 14
    of_x, g, partials = _channel_norm_backward(
        *(upstream, of_branch, x, y, weight, bias, mean, variance, *settings, ctx.relu),
        *(for_x and not ctx.through, keep_g, ctx.sums),
    )
    g = g if keep_g else upstream
    if ctx.through:
        of_x, partials = _through_statistics(
            *(g, x, weight, bias, statistics, partials, rows, *settings),
            *(ctx.relu and not keep_g, any(parameters)),
        )
    if any(parameters):  # GroupNorm's sets may share their parameters
        partials = partials.view(sample_count(shape), -1, *partials.shape[2:])
    of_parameters = parameter_gradients(partials, shape, parameters)
    return of_x if for_x else None, g if for_residual else None, *of_parameters, *[None] * 12


_channel_norm.register_autograd(_backward, setup_context=_save)
