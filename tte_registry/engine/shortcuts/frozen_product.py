"""What the faster products for layers whose weights do not learn have in common."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn


class Product(Protocol):
    def forward(self, x: Tensor) -> Tensor: ...

    def backward(self, gradient: Tensor) -> Tensor: ...


class FrozenProduct(torch.autograd.Function):
    """The gradient of a frozen layer needs no activation, so none is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Product) -> Tensor:
        ctx.product = product
        return product.forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.product.backward(gradient), None


def is_frozen(weight: Tensor, bias: Tensor | None) -> bool:
    return not (weight.requires_grad or (bias is not None and bias.requires_grad))


def plain_layers(model: nn.Module, kind: type[nn.Module]) -> list[Any]:
    """The fp32 layers of exactly this class, whose weight and forward no one has replaced."""
    return [
        layer
        for layer in model.modules()
        if type(layer) is kind
        and type(layer.weight) is nn.Parameter
        and layer.weight.dtype == torch.float32
        and "forward" not in vars(layer)
    ]
