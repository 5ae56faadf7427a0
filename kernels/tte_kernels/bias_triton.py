# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernel of `update_bias_`.

Few rows take one launch. Many take two of the same kernel: the first sums chunks of rows in
parallel, and the second treats those sums as rows. Atomics would save that launch, but their
order, and so the rounding, would differ from run to run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tte_kernels._common_triton import (
    as_planes,
    is_open,
    launch,
    lerp,
    locate_classes,
    locate_rows,
    per_row,
    read_rate,
    tile_shape,
    zero_ruled_out,
)

MAX_BLOCK_CLASSES = 32
MAX_SERIAL_TILES = 128  # at least 4,096 rows
MIN_TILES_PER_CHUNK = 8
MAX_CHUNKS = 1024  # their sums must fit in MAX_SERIAL_TILES


def update(
    bias: Tensor,
    logits: Tensor,
    mask: Tensor | None,
    momentum: float,
    momentum_tensor: Tensor | None,
    gate: Tensor | None,
) -> None:
    """`mask` may also hold integers: how many rows each row of `logits` is the sum of."""
    logits = as_planes(logits)
    planes, classes, rows = logits.shape
    tile = tile_shape(classes, MAX_BLOCK_CLASSES)
    tiles = planes * triton.cdiv(rows, tile["BLOCK_ROWS"])
    class_tiles = triton.cdiv(classes, tile["BLOCK_CLASSES"])
    masked = (None, 0, 0) if mask is None else (mask, *per_row(mask).stride())
    inputs = (logits, *logits.stride(), *masked, classes, rows, tiles)
    if tiles <= MAX_SERIAL_TILES:
        average = (bias, bias.stride(0), 1 - momentum, momentum_tensor, gate)
        launch(_bias_kernel, (1, class_tiles), *inputs, None, None, *average, **tile)
        return
    chunks = min(tiles // MIN_TILES_PER_CHUNK, MAX_CHUNKS)
    sums, counts = bias.new_empty(chunks, classes), bias.new_empty(chunks, dtype=torch.int64)
    launch(
        _bias_kernel, (chunks, class_tiles), *inputs, sums, counts, None, 0, 0.0, None, None, **tile
    )
    update(bias, sums, counts, momentum, momentum_tensor, gate)


@triton.jit
def _bias_kernel(
    logits, logits_plane, logits_class, logits_row,  # each pointer is followed by its strides
    mask, mask_plane, mask_row,
    class_count, row_count, tile_count,
    chunk_sums, chunk_counts,  # written to, as [chunks, classes] and [chunks], if there is no bias
    bias, bias_class, rate, momentum_tensor, gate,
    BLOCK_ROWS: tl.constexpr, BLOCK_CLASSES: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0)
    classes = locate_classes(tl.program_id(1) * BLOCK_CLASSES, BLOCK_CLASSES)
    class_ok = classes < class_count
    sums = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.float32)
    counts = tl.zeros((BLOCK_ROWS,), tl.int64)
    tile = chunk
    while tile < tile_count:  # Triton 3.6 cannot interpret `range` with a run-time bound
        plane, rows = locate_rows(tile, row_count, BLOCK_ROWS)
        row_ok = rows < row_count
        if mask is not None:
            stands_for = tl.load(mask + plane * mask_plane + rows * mask_row, mask=row_ok, other=0)
        else:
            stands_for = row_ok
        stands_for = stands_for.to(tl.int64)
        starts = logits + plane * logits_plane + rows * logits_row
        inside = row_ok[:, None] & class_ok[None, :]
        values = tl.load(starts[:, None] + classes[None, :] * logits_class, mask=inside, other=0.0)
        sums += tl.where(stands_for[:, None] != 0, zero_ruled_out(values.to(tl.float32)), 0.0)
        counts += stands_for
        tile += tl.num_programs(0)
    total, count = tl.sum(sums, 0), tl.sum(counts, 0)

    if bias is None:
        tl.store(chunk_sums + chunk.to(tl.int64) * class_count + classes, total, mask=class_ok)
        tl.store(chunk_counts + chunk, count, mask=tl.program_id(1) == 0)
    else:
        changes = class_ok & (count > 0) & is_open(gate)
        pointers = bias + classes * bias_class
        mean = total / tl.maximum(count, 1).to(tl.float32)
        average = tl.load(pointers, mask=changes, other=0.0)
        tl.store(pointers, lerp(average, mean, read_rate(rate, momentum_tensor)), mask=changes)
