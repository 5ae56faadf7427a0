# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the norms' kernels share.

A set is a run of rows with the same parameters and, in GroupNorm and BatchNorm, statistics.
Whatever follows from the batch size is in `do_not_specialize`, so that it causes no new build.
"""

import triton
import triton.language as tl
from torch import Tensor

from tte_kernels._common_triton import launch
from tte_kernels._norm_fused import TILE, cdiv, interpreted_tile, power_of_2, tile_length

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
SUMMED_COLUMNS = 32


def by_set(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """A [sets, C] tensor and its stride. All sets share one of [C]."""
    return tensor, tensor.stride(0) if tensor is not None and tensor.ndim == 2 else 0


def sum_chunks(sums: Tensor, partials: Tensor) -> None:
    sets, chunks, columns = partials.flatten(2).shape
    block = min(power_of_2(columns), TILE) if interpreted_tile(sums) else SUMMED_COLUMNS
    launch(
        _sum_chunks_kernel,
        (sets * cdiv(columns, block),),
        *(sums, partials, chunks, columns),
        BLOCK_CHUNKS=tile_length(sums, chunks, block),
        BLOCK_COLUMNS=block,
    )


@triton.jit
def widen(values):
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def load_wide(pointers, mask):
    return widen(tl.load(pointers, mask=mask, other=0.0))


@triton.jit
def load_parameter(parameter, start, channels, channel_ok, ABSENT: tl.constexpr):
    if parameter is None:
        values = tl.full(channels.shape, ABSENT, tl.float32)
    else:
        values = load_wide(parameter + start + channels, channel_ok)
    return values


@triton.jit
def store_rounded(pointers, values, mask):
    """Round to the pointers' type, store, and return what was stored, widened."""
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:  # it truncates; a GPU rounds
        bits = values.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(pointers.dtype.element_ty)
    tl.store(pointers, rounded, mask=mask)
    return widen(rounded)


@triton.jit
def store_sums(partials, index, width, channels, channel_ok, for_weight, for_bias):
    """Write one [2, C] entry of the partial sums."""
    pointers = partials + index * 2 * width + channels
    tl.store(pointers, for_weight, mask=channel_ok)
    tl.store(pointers + width, for_bias, mask=channel_ok)


@triton.jit
def column_sums(tile):
    """A lone column goes through a scalar, or Triton may give each thread the whole of it."""
    if tile.shape[1] == 1:
        sums = tl.zeros((1, 1), tl.float32) + tl.sum(tile)
    else:
        sums = tl.sum(tile, 0, keep_dims=True)
    return sums


@triton.jit
def sum_rows(first_row, row_count, stride, column_ok, BLOCK_ROWS: tl.constexpr):
    """Sum `row_count` rows, given [1, columns] pointers into the first."""
    sums = tl.zeros((BLOCK_ROWS, first_row.shape[1]), tl.float32)
    first = 0
    while first < row_count:
        rows = first + tl.arange(0, BLOCK_ROWS)[:, None]
        sums += load_wide(first_row + rows.to(tl.int64) * stride, (rows < row_count) & column_ok)
        first += BLOCK_ROWS
    return column_sums(sums)


@triton.jit(do_not_specialize=["chunks"])
def _sum_chunks_kernel(
    sums, partials, chunks, width,  # [sets, width] from [sets, chunks, width]
    BLOCK_CHUNKS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    strips = tl.cdiv(width, BLOCK_COLUMNS)
    start = (tl.program_id(0) // strips).to(tl.int64) * width
    columns = tl.program_id(0) % strips * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    column_ok = columns < width
    total = sum_rows(partials + start * chunks + columns, chunks, width, column_ok, BLOCK_CHUNKS)
    tl.store(sums + start + columns, total, mask=column_ok)
