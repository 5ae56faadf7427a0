"""On a CPU, the way back through a frozen linear layer skips the rows that have no gradient.

Those are the padding of a text, and in the last block of a model that pools one token, all others.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tte_registry.engine.shortcuts.frozen_product import FrozenProduct, is_frozen, plain_layers

# Below this many multiplications, looking for such rows costs more than skipping them can save.
SMALLEST_PRODUCT = 2**24
# Above this share of the rows, gathering the live ones does.
HIGHEST_LIVE_SHARE = 0.85
GLANCED_COLUMNS = 16


class LiveRows:
    may_look = False
    """Whether the present pass may read values on the host."""

    def reroute(self, model: nn.Module, adapted: set[nn.Module]) -> bool:
        """Returns whether there was any such layer."""
        layers = [layer for layer in plain_layers(model, nn.Linear) if layer not in adapted]
        for layer in layers:
            vars(layer)["forward"] = _Linear(layer, self)
        return bool(layers)


class _Linear:
    def __init__(self, layer: nn.Linear, shortcut: LiveRows) -> None:
        self.layer, self.shortcut = layer, shortcut

    def __call__(self, input: Tensor) -> Tensor:
        large = input.ndim > 2 and input.numel() * self.layer.out_features >= SMALLEST_PRODUCT
        skips = large and input.requires_grad and self.shortcut.may_look
        if skips and is_frozen(self.layer.weight, self.layer.bias):
            # A view that a Function returns cannot be changed in place, so it is made out here.
            return FrozenProduct.apply(input.flatten(0, -2), self).unflatten(0, input.shape[:-1])
        return self.forward(input)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.layer.weight, self.layer.bias)

    def backward(self, gradient: Tensor) -> Tensor:
        weight = self.layer.weight
        gradient, most = gradient.to(weight.dtype), HIGHEST_LIVE_SHARE * len(gradient)
        if _live(gradient[:, :GLANCED_COLUMNS]).sum() > most:
            return gradient @ weight
        live = _live(gradient)
        rows = gradient.index_select(0, live.nonzero().flatten())
        products = rows.new_empty(1 + len(rows), weight.shape[1])
        products[0] = 0  # For every other row.
        torch.mm(rows, weight, out=products[1:])
        return products.index_select(0, live.cumsum(0) * live)


def _live(rows: Tensor) -> Tensor:
    """As `rows.any(1)`, which takes several times as long."""
    return rows.amax(1).logical_or(rows.amin(1))
