"""Two rules for `Fusing` that leave a forward pass as it is, and trim the way back from it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tte_kernels import branch
from tte_registry.engine.shortcuts.deferred import resolved


def _convolve(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Autograd saves a frozen convolution's input, though it needs only the shape and layout.

    In a residual block the input has a second reader, and the norm before sums their gradients.
    """
    input = resolved(input)
    if weight.requires_grad or not input.requires_grad:
        return None
    with saved_tensors_hooks(_pack, lambda restore: restore()):
        return F.conv2d(branch(input), weight, *args, **kwargs)


def _pack(saved: Tensor) -> Callable[[], Tensor]:
    if not saved.requires_grad:
        return lambda: saved
    layout = saved.shape, saved.stride()
    return partial(torch.empty_strided, *layout, dtype=saved.dtype, device=saved.device)


def _unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...] | None:
    input = resolved(input)
    return _Unbind.apply(input, dim) if input.requires_grad and not input.is_contiguous() else None


class _Unbind(torch.autograd.Function):
    """Stacks the gradients in the input's own layout, which saves attention's qkv a copy."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int) -> tuple[Tensor, ...]:
        ctx.dim = dim % input.ndim
        ctx.order = sorted(range(input.ndim), key=input.stride, reverse=True)
        return input.unbind(dim)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        order, dim = ctx.order, ctx.dim
        parts = [gradient.unsqueeze(dim).permute(order) for gradient in gradients]
        return torch.cat(parts, order.index(dim)).movedim(list(range(len(order))), order), None


RULES: dict[Any, Callable[..., Any]] = {F.conv2d: _convolve, Tensor.unbind: _unbind}
