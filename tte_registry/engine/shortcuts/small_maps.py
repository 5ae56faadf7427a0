"""On a CPU, a frozen convolution that gives one sample few positions is a plain product.

PyTorch's is a product too, but with the positions along the axis that MKL vectorises.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tte_registry.engine.shortcuts.frozen_product import plain_layers

SMALLEST_LAYER = 2**17
POSITIONS = range(2, 16)


def reroute_convolutions(model: nn.Module, adapted: set[nn.Module]) -> bool:
    """Returns whether there was any such layer."""
    layers = [
        layer
        for layer in plain_layers(model, nn.Conv2d)
        if (layer.groups, layer.padding_mode, type(layer.padding)) == (1, "zeros", tuple)
        and layer.weight.is_contiguous()
        and layer.weight.numel() >= SMALLEST_LAYER
        and layer not in adapted
    ]
    for layer in layers:
        vars(layer)["forward"] = _Convolution(layer)
    return bool(layers)


class _Convolution:
    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.window = layer.kernel_size, layer.dilation, layer.padding, layer.stride

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        if input.ndim == 4 and input.shape[0] == 1:
            sides = [
                (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
                for side, kernel, dilation, padding, stride in zip(
                    input.shape[2:], *self.window, strict=True
                )
            ]
            if math.prod(sides) in POSITIONS:
                patches = F.unfold(input, *self.window)[0].T.contiguous()
                rows = F.linear(patches, layer.weight.flatten(1), layer.bias)
                return rows.T.contiguous().view(1, -1, *sides)
        return nn.Conv2d.forward(layer, input)
