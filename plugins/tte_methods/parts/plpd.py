"""DeYO's test of whether a prediction rests on an object's shape, which ReCAP uses too."""

import torch.nn.functional as F
from torch import Tensor

import tte_registry as tte
from tte_methods.parts.augment import Transform, transformed

GRID = 4


def plpd(step: tte.Step, transform: Transform | None = None) -> Tensor:
    """Pseudo-label probability difference: what the top class loses when shapes are destroyed."""
    if transform is None:
        destroyed = shuffle_patches(step.images, step.rand(GRID * GRID).argsort(1))
    else:
        destroyed = transformed(step, step.inputs, transform)
    top, predicted = step.probs.max(1, keepdim=True)
    return (top - step.forward(destroyed).probs.gather(1, predicted)).squeeze(1)


def shuffle_patches(images: Tensor, order: Tensor) -> Tensor:
    """Patch i of image b becomes its patch `order[b, i]`, counting row by row."""
    size = images.shape[2:]
    height, width = (max(1, side // GRID) for side in size)
    grid = _resize(images, (GRID * height, GRID * width))
    patches = (
        grid.unflatten(3, (GRID, width)).unflatten(2, (GRID, height)).permute(0, 2, 4, 1, 3, 5)
    )
    index = order[:, :, None, None, None].expand(-1, -1, images.shape[1], height, width)
    shuffled = patches.flatten(1, 2).gather(1, index).unflatten(1, (GRID, GRID))
    return _resize(shuffled.permute(0, 3, 1, 4, 2, 5).reshape(grid.shape), size)


def _resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear")
