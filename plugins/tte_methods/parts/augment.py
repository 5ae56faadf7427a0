"""Random views of images, for input that is already normalised.

Colour operations want values in [0, 1]. The normalisation is not known here, so each image's own
darkest and brightest values stand in for black and white. torchvision is imported late, as that
takes seconds and most methods have no use for it.
"""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

import tte_registry as tte
from tte_methods.parts.distortions import Padding, recolour, warp

Transform = Callable[[Tensor], Tensor]
View = Callable[[tte.Step, Tensor], Tensor]
"""One random view of a batch, which follows from the adapter's seed."""


def set_up_views(setup: tte.Setup, transform: Transform | None, method: str) -> None:
    """The built-in views need images, and move their pixels."""
    if transform is not None:
        return
    if len(setup.input_shape) != 3 or setup.dense:
        found = "the output is dense" if setup.dense else f"a sample is {list(setup.input_shape)}"
        raise tte.TTEError(
            f"{method} augments images [C, H, W] that have one label each, and {found}; "
            "give it a transform= that suits your data"
        )
    # The import runs operators. Inside the first step, they would make it look uncapturable.
    import_module("torchvision.transforms.v2")


def view(step: tte.Step, inputs: Tensor, transform: Transform | None, built_in: View) -> Tensor:
    if transform is None:
        return built_in(step, inputs.float())
    return transformed(step, inputs, transform)


def transformed(step: tte.Step, inputs: Tensor, transform: Transform) -> Tensor:
    """A user's transform may draw from torch's generator, and change its argument."""
    with step.seeded():
        return transform(inputs.float().clone() if inputs.is_floating_point() else inputs.clone())


def roid_view(step: tte.Step, images: Tensor) -> Tensor:
    """Colour jitter, a small affine warp and a flip. It reads no value on the host."""
    return _distort(step, images, "reflection")


def cotta_view(step: tte.Step, images: Tensor) -> Tensor:
    """The same with a repeated edge, a slight blur and a little noise."""
    from torchvision.transforms import v2

    images = _distort(step, images, "border")
    noise = v2.GaussianNoise(sigma=0.005, clip=False)
    with step.seeded():
        if min(images.shape[2:]) > 2:  # The blur reflects two pixels at each edge.
            images = v2.GaussianBlur(5, (0.001, 0.5))(images)
        # One noise for all images, so that a view depends on no other row or rank.
        return _as_pixels(lambda pixels: pixels + noise(torch.zeros_like(pixels[:1])), images)


def memo_view(step: tte.Step, images: Tensor) -> Tensor:
    """A random crop at the input's size, a flip and a mild AugMix."""
    from torchvision.transforms import v2

    crop, flip = v2.RandomResizedCrop(images.shape[2:]), v2.RandomHorizontalFlip()
    with step.seeded():
        return _as_pixels(v2.AugMix(severity=2, all_ops=False, fill=0.5), flip(crop(images)))


def _distort(step: tte.Step, images: Tensor, padding: Padding) -> Tensor:
    """One draw serves the whole batch, as in the authors' code."""
    draws = 2 * step.rand_shared(10) - 1
    gamma, hue, saturation, contrast, brightness, angle, scale, flip = draws[:8]
    colours = 1 + gamma * 0.3, hue * 0.06, 1 + saturation * 0.5, 1 + contrast * 0.3
    images = _as_pixels(lambda pixels: recolour(pixels, *colours, 1 + brightness * 0.4), images)
    # 1/8 of a side is the authors' 1/16 of a side that is padded to twice its length.
    return warp(images, angle * 15, 1 + scale * 0.1, draws[8:] / 8, flip < 0, padding)


def _as_pixels(change: Transform, images: Tensor) -> Tensor:
    """Apply `change` in [0, 1]. Channels that cannot be RGB count as separate grey images."""
    darkest = images.amin((1, 2, 3), keepdim=True)
    span = images.amax((1, 2, 3), keepdim=True) - darkest
    pixels = (images - darkest).div_(span.clamp_min(1e-30))
    changed = change(pixels if images.shape[1] in (1, 3) else pixels.unsqueeze(2))
    return torch.addcmul(darkest, changed.reshape(images.shape), span)
