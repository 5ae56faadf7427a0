# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernel of `ema_merge_` and `sgd_merge_`. An absent tensor compiles its stage away.

No program reads what another writes: each owns a block of every vector, and of the scalars only
`out` is written, by the first program.
"""

import triton
import triton.language as tl
from torch import Tensor

from tte_kernels._common_triton import TILE, is_open, launch, lerp, read_rate, read_scalar

NO_SGD = (None, None, 0.0, None, 0.0, False, None, 0.0, None)


def update(
    weights: Tensor, ensemble: Tensor | None, gate: Tensor | None, schedule: tuple, sgd: tuple
) -> None:
    """`schedule` and `sgd` are the kernel's arguments of those headings."""
    count = weights.numel()
    grid = (triton.cdiv(count, TILE),)
    launch(_merge_kernel, grid, weights, ensemble, gate, count, *schedule, *sgd, BLOCK=TILE)


@triton.jit
def _merge_kernel(
    weights, ensemble, gate, count,
    # schedule
    rate, momentum_tensor, divergence, seen, ramp_samples, temperature, out,
    # sgd
    velocity, gradient, lr, lr_tensor, sgd_momentum, NESTEROV: tl.constexpr,
    source, anchor, anchor_tensor,
    BLOCK: tl.constexpr,
):  # fmt: skip
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate_open = is_open(gate)
    changes = (offsets < count) & gate_open
    values = tl.load(weights + offsets, mask=changes, other=0.0).to(tl.float32)

    if gradient is not None:
        slope = tl.load(gradient + offsets, mask=changes, other=0.0)
        direction = slope + sgd_momentum * tl.load(velocity + offsets, mask=changes, other=0.0)
        tl.store(velocity + offsets, direction, mask=changes)
        if NESTEROV:
            direction = slope + sgd_momentum * direction
        values -= direction * read_scalar(lr, lr_tensor)
        if source is not None:
            origin = tl.load(source + offsets, mask=changes, other=0.0)
            values = lerp(values, origin, read_scalar(anchor, anchor_tensor))
        tl.store(weights + offsets, values, mask=changes)

    if ensemble is not None:
        merge_rate = read_rate(rate, momentum_tensor)
        if divergence is not None:
            share = _share_of_peak(tl.load(divergence), tl.load(seen), ramp_samples, temperature)
            momentum = share * (1.0 - merge_rate)
            merge_rate = 1.0 - momentum
            tl.store(out, momentum, mask=gate_open & (tl.program_id(0) == 0))
        average = tl.load(ensemble + offsets, mask=changes, other=0.0)
        tl.store(ensemble + offsets, lerp(average, values, merge_rate), mask=changes)


@triton.jit
def _share_of_peak(divergence, seen, ramp_samples, temperature):
    ramping = seen.to(tl.float32) / tl.maximum(ramp_samples, 1).to(tl.float32)
    settled = tl.exp(-tl.where(divergence < 0, 0.0, divergence) / temperature)
    return tl.where(seen < ramp_samples, ramping, settled)
