"""Corruptions of a batch of images in [0, 1], cheap enough to apply on the fly."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as T

Shift = Callable[[Tensor, torch.Generator], Tensor]


def noise(images: Tensor, generator: torch.Generator) -> Tensor:
    return images + 0.08 * torch.randn(images.shape, generator=generator)


def contrast(images: Tensor, generator: torch.Generator) -> Tensor:
    return images.mean((2, 3), keepdim=True).lerp(images, 0.25)


def blur(images: Tensor, generator: torch.Generator) -> Tensor:
    return T.gaussian_blur(images, [7, 7], [1.0, 1.0])


def impulses(images: Tensor, generator: torch.Generator) -> Tensor:
    draws = torch.rand(images.shape, generator=generator)
    return images.masked_fill(draws < 0.015, 0).masked_fill(draws > 0.985, 1)


def fog(images: Tensor, generator: torch.Generator) -> Tensor:
    clouds = torch.rand(len(images), 1, 4, 4, generator=generator)
    return images.lerp(0.5 + 0.5 * F.interpolate(clouds, images.shape[2:], mode="bicubic"), 0.6)


def motion(images: Tensor, generator: torch.Generator) -> Tensor:
    return F.avg_pool2d(images, (1, 5), 1, (0, 2), count_include_pad=False)


def darkness(images: Tensor, generator: torch.Generator) -> Tensor:
    """A third of the light, and the shot noise that comes with it."""
    return torch.poisson(images * 100, generator) / 300


def jpeg(images: Tensor, generator: torch.Generator) -> Tensor:
    return T.jpeg((255 * images).round().byte(), 15) / 255


def pixelation(images: Tensor, generator: torch.Generator) -> Tensor:
    return F.interpolate(F.avg_pool2d(images, 2), images.shape[2:])


def speckle(images: Tensor, generator: torch.Generator) -> Tensor:
    return images * (1 + 0.25 * torch.randn(images.shape, generator=generator))


def glare(images: Tensor, generator: torch.Generator) -> Tensor:
    return 0.7 * images + 0.5


def ripples(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each pixel moves by about one pixel, much as its neighbours do."""
    side = images.shape[-1]
    moves = torch.randn(len(images), 2, side // 4, side // 4, generator=generator) * 2 / side
    grid = F.affine_grid(torch.eye(2, 3).expand(len(images), 2, 3), list(images.shape), False)
    grid = grid + F.interpolate(moves, side, mode="bilinear").movedim(1, -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def tint(images: Tensor, generator: torch.Generator) -> Tensor:
    """As under a sodium lamp."""
    return images * torch.tensor([1.1, 0.7, 0.25]).view(3, 1, 1)


def zoom(images: Tensor, generator: torch.Generator) -> Tensor:
    frames = [T.affine(images, 0, [0, 0], 1 + 0.05 * step, [0], 2) for step in range(5)]
    return torch.stack(frames).mean(0)


def snow(images: Tensor, generator: torch.Generator) -> Tensor:
    flakes = torch.rand(len(images), 1, *images.shape[2:], generator=generator) < 0.02
    return (0.8 * images + 0.2).lerp(
        images.new_ones(()), F.max_pool2d(0.7 * flakes, (3, 1), 1, (1, 0))
    )


def banding(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each row has an offset of its own, as from a sensor's read-out."""
    return images + 0.08 * torch.randn(len(images), 1, images.shape[2], 1, generator=generator)


def haze(images: Tensor, generator: torch.Generator) -> Tensor:
    """As through a smeared lens."""
    return images.lerp(F.avg_pool2d(images, 9, 1, 4, count_include_pad=False), 0.7)


def posterisation(images: Tensor, generator: torch.Generator) -> Tensor:
    return (3 * images).round() / 3


def blocks(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each block of 4 × 4 pixels has a colour cast, as in a starved video stream."""
    casts = torch.randn(len(images), 3, *(n // 4 for n in images.shape[2:]), generator=generator)
    return images + 0.1 * F.interpolate(casts, images.shape[2:])


def halo(images: Tensor, generator: torch.Generator) -> Tensor:
    """Too much sharpening."""
    return images + 4 * (images - T.gaussian_blur(images, [7, 7], [1.5, 1.5]))


def smear(images: Tensor, generator: torch.Generator) -> Tensor:
    """Downward, over seven pixels."""
    return F.avg_pool2d(images, (7, 1), 1, (3, 0), count_include_pad=False)


def none(images: Tensor, generator: torch.Generator) -> Tensor:
    return images


SHIFTS: dict[str, Shift] = {
    shift.__name__: shift
    for shift in (
        *(none, noise, contrast, blur, impulses, fog, motion, darkness, jpeg),
        *(pixelation, speckle, glare, ripples, tint, zoom, snow),
        *(banding, haze, posterisation, blocks, halo, smear),
    )
}
