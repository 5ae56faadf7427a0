"""Tells whether a step can be replayed as a CUDA graph, by watching it run on any device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PLAIN = (bool, int, float, str, type(None))
HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.cpu)
HOST_WRITES = (torch.tensor, torch.as_tensor)
MASK_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")


class Uncapturable(Exception):
    pass


class Trace(TorchDispatchMode):
    """Lists the operators with their plain arguments, and stops at one that needs the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.calls: list[tuple[Any, str]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        on_device = any(tensor.device.type == self.device.type for tensor in tensors)
        if op._schema.name in MASK_INDEXING:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                raise Uncapturable("it indexes with a boolean mask")
        elif on_device and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
            *op.tags
        }:
            raise Uncapturable(f"it reads a tensor's value on the host ({op._schema.name})")
        if any(tensor.device.type != self.device.type and tensor.ndim for tensor in tensors):
            raise Uncapturable(f"it computes with a tensor on the host ({op._schema.name})")
        if not op.is_view:
            self.calls.append((op, repr([leaf for leaf in leaves if isinstance(leaf, PLAIN)])))
        return op(*args, **(kwargs or {}))


class RefuseTransfers(TorchFunctionMode):
    """The copies between host and device that no operator shows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        uploads = func in HOST_WRITES and "device" in kwargs and not isinstance(args[0], Tensor)
        if func in HOST_READS or func is Tensor.new_tensor or uploads:
            raise Uncapturable(f"it copies between host and device ({func.__name__})")
        return func(*args, **kwargs)


def trace(step: Callable[[], object], device: torch.device) -> list[tuple[Any, str]]:
    with torch.compiler.set_stance("force_eager"), RefuseTransfers(), Trace(device) as mode:
        step()
    return mode.calls


def capture_refusal(
    step: Callable[[], object], device: torch.device, methods: Sequence[nn.Module]
) -> str | None:
    """Why a replay of `step` would not equal running it, or None. This runs it twice."""
    attributes = [dict(vars(method)) for method in methods]
    try:
        first, second = trace(step, device), trace(step, device)
        for method, before in zip(methods, attributes, strict=True):
            for name, value in vars(method).items():
                if value is not before.get(name) and not _same_plain(value, before.get(name)):
                    return f"it keeps state in the attribute {name!r}, which is not a buffer"
        return None if first == second else "its operators change from one step to the next"
    except Uncapturable as reason:
        return str(reason)
    finally:
        for method, before in zip(methods, attributes, strict=True):
            vars(method).clear()
            vars(method).update(before)


def _same_plain(value: object, other: object) -> bool:
    return isinstance(value, PLAIN) and isinstance(other, PLAIN) and value == other
