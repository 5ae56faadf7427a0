# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the Triton forms share: tiling, launching and a few device functions.

Logits reach every kernel as planes, [planes, classes, rows], with strides of their own. A dense
batch has one plane per image, and [B, K] is a single plane of B rows.

Nothing is autotuned: tuning runs a kernel many times, which would repeat an in-place update.
Triton acts on a kernel's annotations, so only compile-time constants carry one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tte_kernels import _common

RULED_OUT = tl.constexpr(_common.RULED_OUT)

WARPS = 8
THREADS = 32 * WARPS
TILE = 4 * THREADS  # values per program; twice as many make the KL spill registers


def as_planes(logits: Tensor) -> Tensor:
    """View [B, K] or [B, K, P] as [planes, classes, rows]."""
    return logits.T.unsqueeze(0) if logits.ndim == 2 else logits


def per_row(values: Tensor) -> Tensor:
    """View [B] or [B, P] as [planes, rows]."""
    return values.unsqueeze(0) if values.ndim == 1 else values


def tile_shape(classes: int, max_classes: int) -> dict[str, int]:
    """The fewer the classes, the more rows a tile holds."""
    block_classes = min(triton.next_power_of_2(classes), max_classes)
    return {"BLOCK_ROWS": TILE // block_classes, "BLOCK_CLASSES": block_classes}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    if 0 in grid:
        return
    with torch.cuda.device_of(args[0]):  # Triton launches on the current device
        kernel[grid](*args, **constants, num_warps=WARPS)


@triton.jit
def locate_rows(tile, row_count, BLOCK_ROWS: tl.constexpr):
    """A tile's plane and rows. They are int64, as a row times its stride can pass 2³¹."""
    tiles_per_plane = (row_count - 1) // BLOCK_ROWS + 1
    first_row = (tile % tiles_per_plane).to(tl.int64) * BLOCK_ROWS
    return (tile // tiles_per_plane).to(tl.int64), first_row + tl.arange(0, BLOCK_ROWS)


@triton.jit
def locate_classes(first_class, BLOCK_CLASSES: tl.constexpr):
    return (first_class + tl.arange(0, BLOCK_CLASSES)).to(tl.int64)


@triton.jit
def zero_ruled_out(logits):
    return tl.where(logits <= RULED_OUT, 0.0, logits)


@triton.jit
def read_scalar(value, pointer):
    """Join the two halves of `split_scalar`."""
    if pointer is not None:
        value = tl.load(pointer).to(tl.float32)
    return value


@triton.jit
def read_rate(rate, momentum_pointer):
    """1 − momentum. The host takes a float's complement: in fp32, 1 − 0.99999 is off by 0.1%."""
    if momentum_pointer is not None:
        rate = 1.0 - tl.load(momentum_pointer).to(tl.float32)
    return rate


@triton.jit
def is_open(gate):
    result = tl.full((), 1, tl.int1)
    if gate is not None:
        result = tl.load(gate) != 0
    return result


@triton.jit
def lerp(start, end, rate):
    """Exact at both ends, as `torch.lerp` is."""
    gap = end - start
    return tl.where(rate < 0.5, start + gap * rate, end - gap * (1.0 - rate))
