"""What the norms' fused forms share, short of importing Triton: operators and the split of work.

A sum over many rows takes two launches. Programs first sum chunks of the rows, and those partial
sums are then added in a fixed order. Atomics would save a launch, but results would not repeat.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tte_kernels._norm import wide_dtype
from tte_kernels.backend import Backend, resolve_backend

TILE = 4096  # values that a program holds at a time: 16 for each thread
SERIAL_TILES = 8  # so few are left to one program, which saves the second launch
INTERPRETED_TILE: int | None = 2**18  # the interpreter's time goes by operations more than by size


def can_fuse(backend: Backend, x: Tensor) -> bool:
    """The interpreter alone takes float64, in which a check can tell a fault from rounding."""
    fused = resolve_backend(backend, x.device) == "triton"
    return fused and x.numel() > 0 and (x.dtype != torch.float64 or x.is_cpu)


def interpreted_tile(x: Tensor) -> int | None:
    return INTERPRETED_TILE if x.is_cpu else None


def tile_length(x: Tensor, length: int, block_width: int) -> int:
    """How many of `length` rows a tile holds. On a GPU the batch must have no say in that."""
    if tile := interpreted_tile(x):
        return min(tile // block_width, power_of_2(length))
    return TILE // max(block_width, 2)  # with an address and a mask for each value, it would spill


def chunk_count(tiles: int, wanted: int) -> int:
    """One for few tiles and never otherwise, so a smaller batch needs no kernel that is new."""
    return 1 if tiles <= SERIAL_TILES else min(tiles, max(wanted, 2))


def cdiv(count: int, size: int) -> int:
    return (count + size - 1) // size


def power_of_2(least: int) -> int:
    power = 1
    while power < least:
        power *= 2
    return power


def one_launch(module: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a custom operator of a function that allocates its results, and so is its fake form.

    The function of the same name in `module` fills them. It gets the results and then the
    arguments. A schema has no optional results, so one that is not wanted is empty.
    """

    def define(allocate: Callable[..., Any]) -> Any:
        name = allocate.__name__.lstrip("_")

        def run(*arguments: Any) -> Any:
            results = allocate(*arguments)
            tensors = results if isinstance(results, tuple) else (results,)
            fill = getattr(importlib.import_module(f"tte_kernels.{module}"), name)
            fill(*map(unless_empty, tensors), *arguments)
            return results

        schema = torch.library.infer_schema(allocate, mutates_args=())
        op = torch.library.custom_op(f"tte_kernels::{name}", run, mutates_args=(), schema=schema)
        op.register_fake(allocate)
        return op

    return define


def unless_empty(result: Tensor) -> Tensor | None:
    return result if result.numel() else None


def wide_result(x: Tensor, *shape: int, wanted: bool = True) -> Tensor:
    return x.new_empty(shape if wanted else 0, dtype=wide_dtype(x))


def unit_stride(tensor: Tensor | None) -> Tensor | None:
    """Kernels take any distance between rows, but a row's values must be adjacent."""
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()


def parameter_gradients(
    sums: Tensor, shape: tuple[int, ...], wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    """Finish [samples, chunks, 2, C] as the `wanted` gradients of weight and bias, of `shape`."""
    if not any(wanted):
        return [None, None]
    sums = sums if sums.shape[1] == 1 else _sum_chunks(sums)
    return [sums[:, 0, i].view(shape) if want else None for i, want in enumerate(wanted)]


@one_launch("_norm_triton")
def _sum_chunks(partials: Tensor) -> Tensor:
    return wide_result(partials, len(partials), 1, *partials.shape[2:])
