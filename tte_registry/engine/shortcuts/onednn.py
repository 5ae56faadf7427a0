"""Sends a CPU's frozen fp32 products to oneDNN, where that is faster than PyTorch's choice."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tte_registry.engine.shortcuts.frozen_product import FrozenProduct, is_frozen, plain_layers

# Below this many multiplications, calling another library costs more than it saves.
SMALLEST_PRODUCT = 2**20


@cache
def is_faster() -> bool:
    """PyTorch sends fp32 products to MKL, which reaches half of oneDNN's rate on AMD's AVX-512."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def reroute_products(model: nn.Module) -> None:
    for layer in plain_layers(model, nn.Linear):
        vars(layer)["forward"] = partial(_linear, layer)
    for layer in plain_layers(model, nn.Conv2d):
        geometry = layer.kernel_size, layer.stride, layer.padding, layer.groups
        if geometry == ((1, 1), (1, 1), (0, 0), 1):
            vars(layer)["forward"] = partial(_pointwise, layer)


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if _pays(input, weight, bias):
        return FrozenProduct.apply(input, _OneDNNProduct(weight, bias))
    return F.linear(input, weight, bias)


def _pointwise(layer: nn.Conv2d, input: Tensor) -> Tensor:
    """With the channels last, a 1×1 convolution is a linear layer."""
    weight, bias = layer.weight, layer.bias
    if input.is_contiguous(memory_format=torch.channels_last) and _pays(input, weight, bias):
        product = _OneDNNProduct(weight.flatten(1), bias)
        return FrozenProduct.apply(input.movedim(1, -1), product).movedim(-1, 1)
    return F.conv2d(input, weight, bias)


def _pays(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return input.numel() * weight.shape[0] >= SMALLEST_PRODUCT and is_frozen(weight, bias)


class _OneDNNProduct:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        # Beyond two axes the product is a view, which the next layer could not change in place.
        return onednn_linear(x, self.weight, self.bias).detach()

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
