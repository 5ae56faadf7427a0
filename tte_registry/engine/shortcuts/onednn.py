"""Sends a CPU's frozen fp32 products to oneDNN, where that is faster than PyTorch's choice."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from tte_registry.engine.shortcuts.frozen_product import FrozenProduct, is_frozen, plain_layers

# Below this many multiplications, calling another library costs more than it saves.
SMALLEST_PRODUCT = 2**21


@cache
def is_faster() -> bool:
    """PyTorch sends fp32 products to MKL, which reaches half of oneDNN's rate on AMD's AVX-512."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def reroute_products(model: nn.Module, adapted: set[nn.Module]) -> None:
    for layer in plain_layers(model, nn.Linear):
        vars(layer)["forward"] = OneDNN(layer)
    for layer in plain_layers(model, nn.Conv2d):
        geometry = layer.kernel_size, layer.stride, layer.padding, layer.groups, layer.bias is None
        if geometry == ((1, 1), (1, 1), (0, 0), 1, True) and layer not in adapted:
            vars(layer)["forward"] = Pointwise(layer)


class OneDNN:
    """fp32 through oneDNN, on the layer's own weights."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        small = x.numel() * len(weight) < SMALLEST_PRODUCT
        if small or not is_frozen(self.layer):
            return F.linear(x, weight, bias)
        return FrozenProduct.apply(x, _OneDNNProduct(weight, bias))


class _OneDNNProduct:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return onednn_linear(x, self.weight, self.bias)

    def backward(self, gradient: Tensor) -> Tensor:
        return onednn_linear(gradient, self.weight.t(), None)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        return _opaque_onednn_linear(x, weight, bias)
    return _onednn_linear(x, weight, bias)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


# Inductor takes oneDNN's operator only with constant weights, so it gets one that it cannot open.
_opaque_onednn_linear = torch.library.custom_op(
    "tte_registry::onednn_linear", _onednn_linear, mutates_args=()
)
_opaque_onednn_linear.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))


class Pointwise:
    """A 1×1 convolution of one sample is a matrix product, for which no weight is reordered."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.layer = layer

    def __call__(self, x: Tensor) -> Tensor:
        one_sample = x.ndim == 4 and len(x) == 1 and x.is_contiguous()
        if one_sample and x.numel() * self.layer.out_channels >= SMALLEST_PRODUCT:
            return FrozenProduct.apply(x, self)
        return F.conv2d(x, self.layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        product = onednn_linear(self.layer.weight.flatten(1), x.flatten(2)[0].t(), None)
        return torch.ops.aten._unsafe_view(product, (1, -1, *x.shape[2:]))

    def backward(self, gradient: Tensor) -> Tensor:
        shape = (1, self.layer.in_channels, *gradient.shape[2:])
        return conv2d_input(shape, self.layer.weight, gradient)
