# mypy: allow-untyped-defs, allow-incomplete-defs
"""The backward kernels of GroupNorm and BatchNorm, tiled as in `channel_norm_triton.py`."""

import triton.language as tl

from tte_kernels._norm_triton import (
    by_set,
    column_sums,
    load_parameter,
    load_wide,
    store_rounded,
    store_sums,
    sum_rows,
)
from tte_kernels.channel_norm_fused import Tiling
from tte_kernels.channel_norm_triton import (
    counts,
    launch_strips,
    locate_strip,
    locate_tile,
    parameter_arguments,
    row_arguments,
    strip_kernel,
    sum_groups,
)


def channel_norm_backward(
    direct, g, partials, upstream, of_branch, x, y, weight, bias, mean, variance,
    sets, group, eps, relu, *_,
) -> None:  # fmt: skip
    tiling = Tiling(upstream, sets, group)
    launch_strips(
        _channel_norm_backward_kernel,
        tiling,
        tiling.spread if partials is None else tiling.chunks,
        *(upstream, of_branch, x, y, direct, g, partials, mean, *by_set(variance)),
        *parameter_arguments(tiling, weight, bias, eps, relu),
    )


def through_statistics(
    gradient, sums, upstream, x, weight, bias, statistics, partials, rows, sets, group, eps, relu, _
) -> None:
    tiling = Tiling(x, sets, group)
    launch_strips(
        _through_statistics_kernel,
        tiling,
        tiling.spread,
        *(gradient, sums, upstream, x, statistics, sets * tiling.channels),
        *(partials, partials.shape[1], *row_arguments(tiling, rows)),
        *(group if group > 1 else None, *parameter_arguments(tiling, weight, bias, eps, relu)),
        MAX_CHUNKS=tiling.max_chunks,
    )


@strip_kernel
def _channel_norm_backward_kernel(
    upstream, of_branch, x, y, direct, kept, partials, means, variances, statistics_set,
    weight, weight_set, bias, bias_set, sets_per_sample, eps, floor,
    runs, width, run, chunks,
    WIDTH: tl.constexpr, BLOCK_LENGTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    own_set, chunk, channels, channel_ok, strip = locate_strip(
        runs, width, run, chunks, WIDTH, BLOCK_WIDTH
    )
    sample = own_set // sets_per_sample
    mean = load_wide(means + own_set * statistics_set + channels, channel_ok)
    r = tl.rsqrt(load_wide(variances + own_set * statistics_set + channels, channel_ok) + eps)
    scale = load_parameter(weight, sample * weight_set, channels, channel_ok, 1.0) * r
    b = load_parameter(bias, sample * bias_set, channels, channel_ok, 0.0)
    for_weight = tl.zeros((BLOCK_LENGTH, BLOCK_WIDTH), tl.float32)
    for_bias = tl.zeros((BLOCK_LENGTH, BLOCK_WIDTH), tl.float32)
    tile = chunk
    while tile * BLOCK_LENGTH < runs * run:
        offsets, inside, _ = locate_tile(strip, tile, width, run, BLOCK_LENGTH)
        g = load_wide(upstream + offsets, inside)
        if of_branch is not None:
            g += load_wide(of_branch + offsets, inside)
        if x is not None:
            centred = load_wide(x + offsets, inside) - mean
        if y is not None:
            g = tl.where(load_wide(y + offsets, inside) <= floor, 0.0, g)
        elif x is not None:
            g = tl.where(centred * scale + b <= floor, 0.0, g)
        if partials is not None:
            for_weight += g * centred
            for_bias += g
        if kept is not None:
            store_rounded(kept + offsets, g, inside)
        if direct is not None:
            store_rounded(direct + offsets, g * scale, inside)
        tile += chunks
    if partials is not None:
        store_sums(
            partials, own_set * chunks + chunk, width, channels, channel_ok,
            column_sums(for_weight) * r, column_sums(for_bias),
        )  # fmt: skip


@strip_kernel
def _through_statistics_kernel(
    gradient, sums, upstream, x, statistics, statistics_stride,
    partials, partial_count, rows, runs_per_sample,
    group, weight, weight_set, bias, bias_set, sets_per_sample, eps, floor,
    runs, width, run, chunks,
    WIDTH: tl.constexpr, BLOCK_LENGTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
    MAX_CHUNKS: tl.constexpr,
):  # fmt: skip
    own_set, tile, channels, channel_ok, strip = locate_strip(
        runs, width, run, chunks, WIDTH, BLOCK_WIDTH
    )
    sample = own_set // sets_per_sample
    first_chunk = partials + own_set * partial_count * 2 * width + channels
    if sums is not None:  # noqa: SIM102 (the first is decided at build time)
        if (tile == 0) & (own_set % sets_per_sample == 0):
            count = sets_per_sample * partial_count
            store_sums(
                sums, sample, width, channels, channel_ok,
                sum_rows(first_chunk, count, 2 * width, channel_ok, MAX_CHUNKS),
                sum_rows(first_chunk + width, count, 2 * width, channel_ok, MAX_CHUNKS),
            )  # fmt: skip

    pointers = statistics + own_set * width + channels
    mean = load_wide(pointers, channel_ok)
    r = tl.rsqrt(load_wide(pointers + statistics_stride, channel_ok) + eps)
    centre = load_wide(pointers + 2 * statistics_stride, channel_ok)
    pull = load_wide(pointers + 3 * statistics_stride, channel_ok) * r
    w = load_parameter(weight, sample * weight_set, channels, channel_ok, 1.0)
    b = load_parameter(bias, sample * bias_set, channels, channel_ok, 0.0)
    for_weight = sum_rows(first_chunk, partial_count, 2 * width, channel_ok, MAX_CHUNKS)
    for_bias = sum_rows(first_chunk + width, partial_count, 2 * width, channel_ok, MAX_CHUNKS)
    by_variance = pull * r * sum_groups(w * for_weight, channel_ok, group)
    by_mean = pull * sum_groups(w * for_bias, channel_ok, group) + (mean - centre) * by_variance
    scale = w * r
    while tile * BLOCK_LENGTH < runs * run:
        offsets, inside, own_run = locate_tile(strip, tile, width, run, BLOCK_LENGTH)
        g = load_wide(upstream + offsets, inside)
        centred = load_wide(x + offsets, inside) - mean
        g = tl.where(centred * scale + b <= floor, 0.0, g)
        counted = counts(own_run, runs, rows, runs_per_sample)
        indirect = tl.where(counted, by_mean + centred * by_variance, 0.0)
        store_rounded(gradient + offsets, g * scale - indirect, inside)
        tile += chunks
