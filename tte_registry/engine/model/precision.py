"""The number format of the network's passes. What is learnt stays fp32 in all of them."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from tte_registry.errors import TTEError

Precision = Literal["fp32", "bf16", "fp16", "int8"]

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.float32,
}


class Arithmetic(NamedTuple):
    dtype: torch.dtype
    precast: bool = True
    """Whether the frozen weights are cast once. If not, autocast casts them at each use."""

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def low(self) -> bool:
        return self.dtype.itemsize < 4

    @property
    def wide_dtype(self) -> torch.dtype:
        """Of the norm layers, the adapted parameters and the buffers, which are never rounded."""
        return torch.float32 if self.low else self.dtype

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        if not (self.low and torch.amp.is_autocast_available(device.type)):
            return nullcontext()
        # A cached cast would be freed while a captured graph still reads it.
        return torch.autocast(device.type, self.dtype, cache_enabled=False)


def ways_to(dtype: torch.dtype) -> list[Arithmetic]:
    """From the fastest to the safest."""
    precast = Arithmetic(dtype)
    return [precast, Arithmetic(dtype, precast=False)] if precast.low else [precast]


class Casts:
    """Switches a model's tensors between formats. Each copy is kept, as a graph may read it."""

    def __init__(self, model: nn.Module, unrounded: Collection[str]) -> None:
        parameters = dict(model.named_parameters())
        wide = [*model.buffers(), *(parameters.pop(name) for name in set(unrounded))]
        self._wide, self._frozen = (
            [(tensor, tensor.data) for tensor in tensors if tensor.is_floating_point()]
            for tensors in (wide, parameters.values())
        )
        self._copies: dict[tuple[Tensor, torch.dtype, bool], Tensor] = {}
        self._applied: tuple[Arithmetic, bool] | None = None

    def apply(self, arithmetic: Arithmetic, *, channels_last: bool) -> None:
        """`channels_last` lays out the convolutions' kernels so, or each call would do that."""
        if self._applied == (arithmetic, channels_last):
            return
        self._applied = None  # Until all are done, should an interrupt come in between.
        for tensor, own in self._wide:
            tensor.data = self._copy(own, arithmetic.wide_dtype, False)
        for tensor, own in self._frozen:
            dtype = arithmetic.dtype if arithmetic.precast else own.dtype
            tensor.data = self._copy(own, dtype, channels_last and _is_kernel(own))
        self._applied = arithmetic, channels_last

    def _copy(self, own: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
        if own.dtype == dtype and not channels_last:
            return own
        if (key := (own, dtype, channels_last)) not in self._copies:
            layout = torch.channels_last if channels_last else torch.preserve_format
            self._copies[key] = own.to(dtype, memory_format=layout)
        return self._copies[key]


def _is_kernel(weight: Tensor) -> bool:
    """One of 1×1 is the same in both layouts."""
    return weight.ndim == 4 and weight.shape[2:] != (1, 1)


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The model's device, and the dtype of its largest tensor."""
    tensors = [tensor for tensor in model.parameters() if tensor.is_floating_point()]
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1:
        found = ", ".join(sorted(map(str, devices))) or "none"
        raise TTEError(f"the model must have float parameters, all on one device; found {found}")
    return devices.pop(), max(tensors, key=Tensor.numel).dtype
