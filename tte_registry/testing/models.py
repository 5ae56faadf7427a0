"""Two tiny random classifiers and their images, made so that selective methods select.

They are confident on some images and unsure of others, their predictions spread over many
classes, and shuffling an image's patches changes them.
"""

import copy
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES = 100
BATCH_SIZE = 8
SIDE = 16
WIDTH = 24


def images(count: int, seed: int) -> Tensor:
    """Smooth patterns [count, 3, SIDE, SIDE], normalised as a model's inputs usually are."""
    coarse = torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, size=SIDE, mode="bilinear")


def stream() -> list[Tensor]:
    return list(images(4 * BATCH_SIZE, seed=1).split(BATCH_SIZE))


def source_batches() -> list[Tensor]:
    """Faint ones: a wide spread of clean features makes a method like ReCAP trust no sample."""
    return list((0.1 * images(2 * BATCH_SIZE, seed=2)).split(BATCH_SIZE))


def _cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 8), (8, 16), (16, WIDTH), (WIDTH, WIDTH)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs, momentum=None), nn.GELU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(WIDTH, CLASSES))


def _vit() -> nn.Module:
    from timm.models import VisionTransformer  # Slow to import, and a listing does not need it.

    model = VisionTransformer(
        SIDE, 4, num_classes=CLASSES, embed_dim=WIDTH, depth=2, num_heads=2, mlp_ratio=2.0
    )
    # At timm's small initial scale, attention is uniform and blind to a patch's place.
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=1.0 if name == "pos_embed" else WIDTH**-0.5)
    return model


ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {"BatchNorm CNN": _cnn, "ViT": _vit}


@cache
def small_model(architecture: str, sharpness: float) -> nn.Module:
    """`sharpness` is the standard deviation of each logit over images. Do not change the model."""
    model = copy.deepcopy(_standardised(architecture))
    for parameter in _head(model).parameters():
        parameter.detach().mul_(sharpness)
    return model


@cache
@torch.no_grad()
def _standardised(architecture: str) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = ARCHITECTURES[architecture]()
    sample = images(256, seed=0)
    model.train()(sample)  # BatchNorm stores its statistics.
    spread, mean = torch.std_mean(model.eval()(sample), dim=0)
    head = _head(model)
    head.weight.div_(spread.unsqueeze(1))
    head.bias.sub_(mean).div_(spread)
    return model


def _head(model: nn.Module) -> nn.Linear:
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
