"""Finds a model's head, and the shape of its output, by running one sample through it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tte_registry.engine.batch import Batch
from tte_registry.errors import TTEError

HEAD_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Signature:
    """What only a first batch reveals. It is saved, so that a state loads before any batch."""

    input_shape: tuple[int, ...]
    num_classes: int
    dense: bool
    head: str | None
    feature_shape: tuple[int, ...]
    """Of one sample's dropout mask: the width of the head's input, and 1 along space or tokens."""
    linear_head: bool
    """Whether the logits are the head's output, and the head is one matrix."""


def logits_of(output: Any) -> Tensor:
    """The logits in a model's output: itself, its `logits` or `out`, or its first or only item."""
    if isinstance(output, Mapping):
        keys = [key for key in ("logits", "out") if key in output] or list(output)
        logits = output[keys[0]] if len(keys) == 1 or "logits" in keys else None
    else:
        logits = getattr(output, "logits", output)
    if isinstance(logits, tuple | list) and logits:
        logits = logits[0]
    if not isinstance(logits, Tensor) or logits.ndim < 2 or not logits.is_floating_point():
        found = (
            f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(output).__name__
        )
        raise TTEError(
            "the model must return float logits [B, K] or [B, K, ...], alone or as `logits` of an "
            f"object or a dict; it returned {found}"
        )
    return logits


def find_signature(
    model: nn.Module, batch: Batch, head: str | None, narrow: Callable[[Tensor], Tensor]
) -> Signature:
    """The head is the last linear or convolutional layer on which the logits depend."""
    calls: list[tuple[str, Tensor, Tensor]] = []
    names = {
        module: name
        for name, module in model.named_modules()
        if (isinstance(module, HEAD_TYPES) if head is None else name == head)
    }
    tracer = torch.zeros((), device=batch.main.device, requires_grad=True)

    def trace(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if args and isinstance(output, Tensor) and len(output) == len(batch):
            output = output + tracer
            calls.append((names[module], args[0], output))
            return output.clone()  # The next layer may work in place.
        return output

    handles = [module.register_forward_hook(trace) for module in names]
    try:
        with torch.enable_grad():
            logits = logits_of(batch.call(model))
    finally:
        for handle in handles:
            handle.remove()

    shapes = tuple(batch.main.shape[1:]), narrow(logits).shape[1], logits.ndim > 2
    for name, features, output in reversed(calls):
        if _depends(logits, output):
            module = model.get_submodule(name)
            axis = features.ndim - 1 if isinstance(module, nn.Linear) else 1
            width = tuple(n if i == axis else 1 for i, n in enumerate(features.shape))[1:]
            one_matrix = (
                isinstance(module, HEAD_TYPES) and module.weight[0].numel() == features[0].numel()
            )
            linear = one_matrix and _same_values(logits, output)
            return Signature(*shapes, head=name, feature_shape=width, linear_head=linear)
    if head is not None:
        raise TTEError(f"head={head!r} is not a layer through which the logits pass")
    return Signature(*shapes, head=None, feature_shape=(), linear_head=False)


def _depends(logits: Tensor, output: Tensor) -> bool:
    if not logits.requires_grad:
        return False
    ones = torch.ones_like(logits)
    return (
        torch.autograd.grad(logits, output, ones, retain_graph=True, allow_unused=True)[0]
        is not None
    )


def _same_values(logits: Tensor, output: Tensor) -> bool:
    if logits.ndim > 2 or logits.numel() != output.numel():
        return False
    return logits.is_meta or torch.allclose(
        logits.flatten(), output.flatten().to(logits), equal_nan=True
    )
