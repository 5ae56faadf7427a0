# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels of `layer_norm`. The formulas are in `row_norm.py`. A tile holds whole rows."""

import triton
import triton.language as tl
from torch import Tensor

from tte_kernels._common_triton import launch, locate_rows
from tte_kernels._norm import parameter_shape, sample_count
from tte_kernels._norm_fused import cdiv
from tte_kernels._norm_triton import (
    by_set,
    column_sums,
    load_parameter,
    load_wide,
    store_rounded,
    store_sums,
)
from tte_kernels.row_norm import row_tiling


def layer_norm(y, total, x, residual, weight, bias, eps, centred) -> None:
    sets = sample_count(parameter_shape(weight, bias))
    rows, block_rows, block_width = row_tiling(x, sets)
    launch(
        _layer_norm_kernel,
        (sets * cdiv(rows, block_rows),),
        *(y, total, *_by_row(x), *_by_row(residual), *by_set(weight), *by_set(bias), eps, rows),
        *(centred, x.shape[-1], block_rows, block_width),
    )


def layer_norm_backward(
    gradient, partials, upstream, total_upstream, total, weight, eps, centred, sets, *_
) -> None:
    rows, block_rows, block_width = row_tiling(total, sets)
    chunks = cdiv(rows, block_rows) if partials is None else partials.shape[1]
    launch(
        _layer_norm_backward_kernel,
        (sets * chunks,),
        *(*_by_row(upstream), *_by_row(total_upstream), *_by_row(total), *by_set(weight)),
        *(gradient, partials, eps, rows, chunks),
        *(centred, total.shape[-1], block_rows, block_width),
    )


def _by_row(x: Tensor | None) -> tuple[Tensor | None, int]:
    return by_set(x if x is None else x.view(-1, x.shape[-1]))


@triton.jit
def _row_mean(values, WIDTH: tl.constexpr):
    return tl.sum(values, 1, keep_dims=True) * (1.0 / WIDTH)


@triton.jit
def _normalise(t, channel_ok, eps, CENTRED: tl.constexpr, WIDTH: tl.constexpr):
    """n and r. Past a row's end, t and n are 0."""
    if CENTRED:
        t = tl.where(channel_ok, t - _row_mean(t, WIDTH), 0.0)
    r = tl.rsqrt(_row_mean(t * t, WIDTH) + eps)
    return t * r, r


@triton.jit(do_not_specialize=["row_count"])
def _layer_norm_kernel(
    y, total,  # contiguous
    x, x_row, residual, residual_row, weight, weight_set, bias, bias_set,  # each with its stride
    eps, row_count,  # of one set
    CENTRED: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    own_set, rows = locate_rows(tl.program_id(0), row_count, BLOCK_ROWS)
    channels = tl.arange(0, BLOCK_WIDTH)[None, :]
    channel_ok = channels < WIDTH
    inside = (rows < row_count)[:, None] & channel_ok
    rows = own_set * row_count + rows[:, None]
    t = load_wide(x + rows * x_row + channels, inside)
    w = load_parameter(weight, own_set * weight_set, channels, channel_ok, 1.0)
    b = load_parameter(bias, own_set * bias_set, channels, channel_ok, 0.0)
    if residual is not None:
        t += load_wide(residual + rows * residual_row + channels, inside)
        t = store_rounded(total + rows * WIDTH + channels, t, inside)
    n, _ = _normalise(t, channel_ok, eps, CENTRED, WIDTH)
    store_rounded(y + rows * WIDTH + channels, n * w + b, inside)


@triton.jit(do_not_specialize=["row_count", "chunks"])
def _layer_norm_backward_kernel(
    upstream, upstream_row, total_upstream, total_upstream_row, total, total_row,
    weight, weight_set,
    gradient, partials,  # contiguous; the second is [sets, chunks, 2, WIDTH]
    eps, row_count, chunks,
    CENTRED: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    own_set, tile = program // chunks, program % chunks
    channels = tl.arange(0, BLOCK_WIDTH)[None, :]
    channel_ok = channels < WIDTH
    w = load_parameter(weight, own_set * weight_set, channels, channel_ok, 1.0)
    for_weight = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    for_bias = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    while tile * BLOCK_ROWS < row_count:
        rows = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        inside = (rows < row_count) & channel_ok
        rows += own_set * row_count
        g = load_wide(upstream + rows * upstream_row + channels, inside)
        t = load_wide(total + rows * total_row + channels, inside)
        if total_upstream is not None:  # asked for early, to arrive during the sums
            direct = load_wide(total_upstream + rows * total_upstream_row + channels, inside)
        n, r = _normalise(t, channel_ok, eps, CENTRED, WIDTH)
        if partials is not None:
            for_weight += tl.where(inside, g * n, 0.0)  # with ε = 0, n is NaN past the last row
            for_bias += g
        if gradient is not None:
            g *= w
            slope = g - n * _row_mean(g * n, WIDTH)
            if CENTRED:
                slope -= _row_mean(g, WIDTH)
            slope *= r
            if total_upstream is not None:
                slope += direct
            store_rounded(gradient + rows * WIDTH + channels, slope, inside)
        tile += chunks
    if partials is not None:
        store_sums(
            partials, program, WIDTH, channels, channel_ok,
            column_sums(for_weight), column_sums(for_bias),
        )  # fmt: skip
