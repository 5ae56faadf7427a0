# mypy: allow-untyped-defs, allow-incomplete-defs
"""The forward kernels of GroupNorm and BatchNorm. The formulas are in `channel_norm_fused.py`.

A program walks along one chunk of one strip, in tiles of [positions, channels]. In memory a set
is [runs, C, run]. Contiguous input has a run for each row. Channels-last input has runs of one
position, and Triton folds the divisions by 1 away.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tte_kernels._common_triton import launch, lerp, read_scalar
from tte_kernels._norm import parameter_shape, sample_count
from tte_kernels._norm_fused import cdiv
from tte_kernels._norm_triton import (
    by_set,
    column_sums,
    load_parameter,
    load_wide,
    store_rounded,
    widen,
)
from tte_kernels.channel_norm_fused import ADJACENT_CHANNELS, MAX_CHUNKS, Tiling

MIXED_CHANNELS = tl.constexpr(ADJACENT_CHANNELS)  # a wider strip is a single group
SMALL_PLANE = 256

strip_kernel = triton.jit(
    do_not_specialize=[
        *("runs", "chunks", "partial_count", "runs_per_sample", "sets_per_sample", "group"),
        *("rows", "share_tensor", "statistics_stride"),
    ]
)


def launch_strips(kernel: Any, tiling: Tiling, chunks: int, *args: Any, **constants: Any) -> None:
    # Unless a run is a multiple of 16, every value's address takes a division. Small planes, such
    # as 7×7 and 14×14, are few enough to get a build each, in which it becomes a product.
    run = tl.constexpr(tiling.run) if tiling.run < SMALL_PLANE and tiling.run % 16 else tiling.run
    launch(
        kernel,
        (tiling.strips * chunks,),
        *args,
        *(tiling.positions // tiling.run, tiling.channels, run, chunks),
        WIDTH=tiling.width,
        BLOCK_LENGTH=tiling.block_length,
        BLOCK_WIDTH=tiling.block_width,
        **constants,
    )


def row_arguments(tiling: Tiling, rows: Tensor | None) -> tuple[Any, ...]:
    runs_per_sample = 1 if rows is None else tiling.positions // tiling.run // len(rows)
    return rows, tl.constexpr(1) if runs_per_sample == 1 else runs_per_sample  # saves a division


def parameter_arguments(
    tiling: Tiling, weight: Tensor | None, bias: Tensor | None, eps: float, relu: bool
) -> tuple[Any, ...]:
    """The ReLU is a floor, at 0 or at −∞, which saves a build."""
    sets_per_sample = tiling.sets // sample_count(parameter_shape(weight, bias))
    return *by_set(weight), *by_set(bias), sets_per_sample, eps, 0.0 if relu else -math.inf


def partial_moments(partials, x, rows, sets, group) -> None:
    tiling = Tiling(x, sets, group)
    arguments = (partials, x, *row_arguments(tiling, rows))
    launch_strips(_partial_moments_kernel, tiling, tiling.chunks, *arguments)


def pool_moments(moments, partials) -> None:
    _, chunks, _, channels = partials.shape
    grid = (cdiv(channels, ADJACENT_CHANNELS),)
    constants = (MAX_CHUNKS, ADJACENT_CHANNELS)
    launch(_pool_moments_kernel, grid, moments, partials, chunks, channels, *constants)


def channel_norm(
    y, statistics, x, residual, weight, bias, stored_mean, stored_variance, rows, partials,
    share, share_tensor, as_prior, frozen, sets, group, eps, relu,
) -> None:  # fmt: skip
    tiling = Tiling(x, sets, group)
    measures = partials is None and not frozen
    launch_strips(
        _channel_norm_kernel,
        tiling,
        1 if measures else tiling.spread,
        *(y, x, residual, statistics, sets * tiling.channels, stored_mean, stored_variance),
        # Any pointer will do for no partial sums, and one build then serves every batch size.
        *((statistics, 0) if partials is None else (partials, partials.shape[1])),
        *(*row_arguments(tiling, rows), share, share_tensor, float(as_prior)),
        *(group if group > 1 else None, *parameter_arguments(tiling, weight, bias, eps, relu)),
        MAX_CHUNKS=tiling.max_chunks,
    )


@triton.jit
def locate_strip(runs, width, run, chunks, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr):
    """A program's set, chunk, channels and their mask, and the strip that `locate_tile` takes."""
    strips = tl.cdiv(width, WIDTH)
    lanes = tl.arange(0, BLOCK_WIDTH)[None, :]
    channels = tl.program_id(0) % strips * WIDTH + lanes  # neighbours in memory run side by side
    channel_ok = (lanes < WIDTH) & (channels < width)
    chunk = tl.program_id(0) // strips % chunks
    own_set = (tl.program_id(0) // strips // chunks).to(tl.int64)
    starts = (own_set * runs * width + channels) * run
    return own_set, chunk, channels, channel_ok, (starts, channel_ok, runs)


@triton.jit
def locate_tile(strip, tile, width, run, BLOCK_LENGTH: tl.constexpr):
    """A tile's offsets, their mask, and the run of each position."""
    starts, channel_ok, runs = strip
    positions = tile * BLOCK_LENGTH + tl.arange(0, BLOCK_LENGTH)[:, None]
    own_run = positions // run
    offsets = starts + (own_run.to(tl.int64) * width * run + positions % run)
    return offsets, (own_run < runs) & channel_ok, own_run


@triton.jit
def counts(own_run, runs, rows, runs_per_sample):
    """Whether each position has a part in the statistics."""
    result = own_run < runs
    if rows is not None:
        result = tl.load(rows + own_run // runs_per_sample, mask=result, other=0) != 0
    return result


@triton.jit
def sum_groups(values, channel_ok, group):
    """Give each channel the sum over its group."""
    if group is not None:
        values = tl.where(channel_ok, values, 0.0)
        if values.shape[1] > MIXED_CHANNELS:
            values = tl.zeros_like(values) + tl.sum(values)
        else:
            own_group = tl.arange(0, values.shape[1]) // group
            same = own_group[:, None] == own_group[None, :]
            values = tl.sum(tl.where(same, values, 0.0), 1)[None, :]
    return values


@triton.jit
def _pool(count, mean, squares):
    """Pool moments along axis 0. `squares` are deviations from each part's own mean."""
    count += tl.zeros_like(mean)
    total = column_sums(count)
    centre = column_sums(count * mean) / tl.maximum(total, 1.0)
    squares += count * (mean - centre) * (mean - centre)
    return total, centre, column_sums(squares)


@triton.jit
def _measure(
    x, rows, runs_per_sample, strip, tile, runs, width, run, chunks,
    BLOCK_LENGTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    """A chunk's moments in one read, by Welford's update in each place of the tile."""
    count = widen(tl.zeros((BLOCK_LENGTH, 1), x.dtype.element_ty))
    mean = tl.zeros((BLOCK_LENGTH, BLOCK_WIDTH), tl.float32)
    squares = tl.zeros((BLOCK_LENGTH, BLOCK_WIDTH), tl.float32)
    while tile * BLOCK_LENGTH < runs * run:
        offsets, inside, own_run = locate_tile(strip, tile, width, run, BLOCK_LENGTH)
        values = load_wide(x + offsets, inside)
        counted = counts(own_run, runs, rows, runs_per_sample)
        count += counted.to(tl.float32)
        gap = tl.where(counted, values - mean, 0.0)
        step = gap * (1.0 / tl.maximum(count, 1.0))
        mean += step
        squares += gap * (gap - step)
        tile += chunks
    return _pool(count, mean, squares)


@triton.jit
def _pool_partials(first_chunk, count, width, channel_ok, MAX_CHUNKS: tl.constexpr):
    chunks = tl.arange(0, MAX_CHUNKS)[:, None]
    pointers, inside = first_chunk + chunks * 3 * width, (chunks < count) & channel_ok
    mean, squares = load_wide(pointers + width, inside), load_wide(pointers + 2 * width, inside)
    return _pool(load_wide(pointers, inside), mean, squares)


@strip_kernel
def _partial_moments_kernel(
    partials, x, rows, runs_per_sample,
    runs, width, run, chunks,
    WIDTH: tl.constexpr, BLOCK_LENGTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    own_set, chunk, channels, channel_ok, strip = locate_strip(
        runs, width, run, chunks, WIDTH, BLOCK_WIDTH
    )
    count, mean, squares = _measure(
        x, rows, runs_per_sample, strip, chunk, runs, width, run, chunks, BLOCK_LENGTH, BLOCK_WIDTH
    )
    pointers = partials + (own_set * chunks + chunk) * 3 * width + channels
    tl.store(pointers, count, mask=channel_ok)
    tl.store(pointers + width, mean, mask=channel_ok)
    tl.store(pointers + 2 * width, squares, mask=channel_ok)


@strip_kernel
def _pool_moments_kernel(
    moments, partials, chunks, width, MAX_CHUNKS: tl.constexpr, BLOCK_WIDTH: tl.constexpr
):
    channels = tl.program_id(0) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    channel_ok = channels < width
    count, mean, squares = _pool_partials(
        partials + channels, chunks, width, channel_ok, MAX_CHUNKS
    )
    tl.store(moments + channels, mean, mask=channel_ok)
    tl.store(moments + width + channels, squares / tl.maximum(count, 1.0), mask=channel_ok)


@strip_kernel
def _channel_norm_kernel(
    y, x, residual, statistics, statistics_stride, stored_mean, stored_variance,
    partials, partial_count, rows, runs_per_sample, share, share_tensor, lost_degrees,
    group, weight, weight_set, bias, bias_set, sets_per_sample, eps, floor,
    runs, width, run, chunks,
    WIDTH: tl.constexpr, BLOCK_LENGTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
    MAX_CHUNKS: tl.constexpr,
):  # fmt: skip
    own_set, tile, channels, channel_ok, strip = locate_strip(
        runs, width, run, chunks, WIDTH, BLOCK_WIDTH
    )
    mean = load_parameter(stored_mean, 0, channels, channel_ok, 0.0)
    variance = load_parameter(stored_variance, 0, channels, channel_ok, 0.0)
    if statistics is not None:
        if partial_count == 0:  # The strip is short, so its second read comes from the cache.
            count, centre, squares = _measure(
                x, rows, runs_per_sample, strip, tile, runs, width, run, chunks,
                BLOCK_LENGTH, BLOCK_WIDTH,
            )  # fmt: skip
        else:
            first_chunk = partials + own_set * partial_count * 3 * width + channels
            count, centre, squares = _pool_partials(
                first_chunk, partial_count, width, channel_ok, MAX_CHUNKS
            )
        if group is not None:
            gap = centre
            centre = sum_groups(centre, channel_ok, group) / group
            gap -= centre
            squares = sum_groups(squares + count * gap * gap, channel_ok, group)
            count *= group
        share = read_scalar(share, share_tensor)
        mean = lerp(mean, centre, share)
        variance = lerp(variance, squares / tl.maximum(count - lost_degrees, 1.0), share)
        pointers, writes = statistics + own_set * width + channels, channel_ok & (tile == 0)
        tl.store(pointers, mean, mask=writes)
        tl.store(pointers + statistics_stride, variance, mask=writes)
        tl.store(pointers + 2 * statistics_stride, centre, mask=writes)
        tl.store(pointers + 3 * statistics_stride, share / tl.maximum(count, 1.0), mask=writes)

    sample = own_set // sets_per_sample
    w = load_parameter(weight, sample * weight_set, channels, channel_ok, 1.0)
    b = load_parameter(bias, sample * bias_set, channels, channel_ok, 0.0)
    scale = w * tl.rsqrt(variance + eps)
    while tile * BLOCK_LENGTH < runs * run:
        offsets, inside, _ = locate_tile(strip, tile, width, run, BLOCK_LENGTH)
        values = (load_wide(x + offsets, inside) - mean) * scale + b
        if residual is not None:
            values += load_wide(residual + offsets, inside)
        store_rounded(y + offsets, tl.where(values < floor, floor, values), inside)  # keeps NaN
        tile += chunks
