"""Detectors fix BatchNorm as a scale and a shift. On request it is BatchNorm again.

Only on request: the layers before it were fine-tuned after it was fixed, so its statistics may no
longer describe even clean inputs. Measuring them all anew costs DETR most of its precision. The
first layer follows a convolution that fine-tuning mostly leaves alone, and is the safest to thaw.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tte_registry.engine.model.batch import seeded_noise

BUFFERS = {"weight", "bias", "running_mean", "running_var"}


class Thawed(nn.BatchNorm2d):
    frozen_class: type[nn.Module]

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        for activation in self.children():
            output = activation(output)
        return output


def thaw(model: nn.Module, *, first_only: bool = False) -> None:
    """Such a layer is known by its buffers, and by computing what BatchNorm would."""
    layer: Any
    for layer in model.modules():
        is_candidate = layer._buffers.keys() == BUFFERS and not isinstance(layer, Thawed)
        if not is_candidate or layer.weight is None or layer.weight.is_meta:
            continue
        x = (4 * seeded_noise((2, len(layer.weight), 3, 3)) - 2).to(layer.weight)
        expected, before = layer(x), dict(vars(layer))
        vars(layer).update(
            frozen_class=type(layer),
            eps=getattr(layer, "eps", 1e-5),
            num_features=len(layer.weight),
            num_batches_tracked=None,
            momentum=0.1,
            affine=True,
            track_running_stats=True,
        )
        layer.__class__ = Thawed
        if not torch.allclose(layer(x), expected, rtol=0.01, atol=0.01 * float(expected.std())):
            layer.__class__, layer.__dict__ = layer.frozen_class, before
        elif first_only:
            return


def make_learnable(model: nn.Module) -> bool:
    """Turn the frozen layers' scale and shift into parameters. Returns whether there were any."""
    thaw(model)
    layers = [layer for layer in model.modules() if isinstance(layer, Thawed)]
    for layer in layers:
        for name in ("weight", "bias"):
            setattr(layer, name, nn.Parameter(getattr(layer, name), requires_grad=False))
    return bool(layers)


def freeze(model: nn.Module) -> nn.Module:
    """Give an exported model its own classes back."""
    for layer in model.modules():
        if isinstance(layer, Thawed):
            layer.__class__ = vars(layer).pop("frozen_class")
    return model
