"""LayerNorm and RMSNorm, with the residual add that comes before them.

Per row, with upstream gradient g, and with means taken along the row:

    t = x + residual        r = 1/√(var(t) + ε)        n = (t − mean(t))·r        y = n·w + b
    ∂t = r·(g·w − mean(g·w) − n·mean(g·w·n))           ∂w = Σ g·n                 ∂b = Σ g

RMSNorm drops mean(t) and mean(g·w). The fused backward pass has each row at hand, so it works out
the statistics again, and nothing is saved but t and w.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tte_kernels._norm import (
    check_activation,
    checked_parameters,
    is_native,
    learns,
    native_input,
    parameter_shape,
    sample_count,
    scale_and_shift,
    widen,
)
from tte_kernels._norm_fused import (
    TILE,
    can_fuse,
    cdiv,
    chunk_count,
    one_launch,
    parameter_gradients,
    power_of_2,
    tile_length,
    unit_stride,
    wide_result,
)
from tte_kernels.backend import Backend

# Two for each of an H100's processors. Each writes partial sums that must be read again.
SUMMING_PROGRAMS = 264


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    backend: Backend = "auto",
    *,
    residual: Tensor | None = None,
    centred: bool = True,
) -> tuple[Tensor, Tensor]:
    """Normalise the last dimension of total = x + residual. Returns (normalised, total).

    Both have x's type, to which `weight` and `bias` are never rounded. Those are [C], or [B, C]
    to give each of B samples its own. `centred=False` is RMSNorm.
    """
    check_activation(x, residual, 1)
    weight, bias = checked_parameters(x, x.shape[-1], weight, bias)
    if can_fuse(backend, x) and x.shape[-1] <= TILE:
        tensors = (_as_rows(x), _as_rows(residual), unit_stride(weight), unit_stride(bias))
        y, total = _layer_norm(*tensors, eps, centred)
        return y, x if residual is None else total
    total = x if residual is None else (x + residual).to(x.dtype)
    return _normalise_torch(total, weight, bias, eps, centred).to(x.dtype), total


def _normalise_torch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool
) -> Tensor:
    if not is_native(weight, bias):
        return scale_and_shift(_normalise_torch(x, None, None, eps, centred), weight, bias, -1)
    if centred:
        # A CPU would add up the parameters' gradients in x's type, and lose most of a long sum.
        x = widen(x) if learns(weight, bias) else native_input(x, weight)
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    scaled = F.rms_norm(widen(x), x.shape[-1:], weight, eps)
    return scaled if bias is None else scaled + bias


def _as_rows(x: Tensor | None) -> Tensor | None:
    """x, or a copy if its rows are not evenly spaced."""
    if x is None or x.is_contiguous():
        return x
    return x.reshape(-1, x.shape[-1]).view(x.shape) if x.stride(-1) == 1 else x.contiguous()


def row_tiling(x: Tensor, sets: int) -> tuple[int, int, int]:
    """The rows of a set, the rows of a tile, and a tile's width."""
    rows, block_width = x.numel() // x.shape[-1] // sets, power_of_2(x.shape[-1])
    return rows, tile_length(x, rows, block_width), block_width


@one_launch("row_norm_triton")
def _layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0 if residual is None else x.shape)


@one_launch("row_norm_triton")
def _layer_norm_backward(
    upstream: Tensor,
    total_upstream: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    eps: float,
    centred: bool,
    sets: int,
    for_total: bool,
    for_parameters: bool,
) -> tuple[Tensor, Tensor]:
    rows, block_rows, _ = row_tiling(total, sets)
    chunks = chunk_count(cdiv(rows, block_rows), SUMMING_PROGRAMS // sets)
    partials = wide_result(total, sets, chunks, 2, total.shape[-1], wanted=for_parameters)
    return total.new_empty(total.shape if for_total else 0), partials


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, bias, *ctx.settings = inputs
    ctx.save_for_backward(x if residual is None else output[1], weight)
    ctx.shape = parameter_shape(weight, bias)
    ctx.set_materialize_grads(False)
    if residual is None or not any(ctx.needs_input_grad[:2]):
        ctx.mark_non_differentiable(output[1])


def _backward(
    ctx: Any, upstream: Tensor | None, total_upstream: Tensor | None
) -> tuple[Tensor | None, ...]:
    inputs, parameters = ctx.needs_input_grad[:2], ctx.needs_input_grad[2:4]
    gradient = total_upstream
    of_parameters: list[Tensor | None] = [None, None]
    if upstream is not None:
        total, weight = ctx.saved_tensors
        gradient, partials = _layer_norm_backward(
            *(_as_rows(upstream), _as_rows(total_upstream), total, weight, *ctx.settings),
            *(sample_count(ctx.shape), any(inputs), any(parameters)),
        )
        of_parameters = parameter_gradients(partials, ctx.shape, parameters)
    return *(gradient if wanted else None for wanted in inputs), *of_parameters, None, None


_layer_norm.register_autograd(_backward, setup_context=_save)
