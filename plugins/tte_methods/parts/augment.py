"""Random views of images, made with torchvision, for input that is already normalised.

torchvision's colour operations want values in [0, 1], and clip to them. The normalisation is not
known here, so each image's own darkest and brightest values stand in for black and white.
torchvision reads its parameters on the host, so a step that makes a view is never a CUDA graph.
It is imported late, as that takes seconds and most methods have no use for it.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tte_registry as tte

Transform = Callable[[Tensor], Tensor]


def require_images(setup: tte.Setup, transform: Transform | None, method: str) -> None:
    """The built-in views need images, and move their pixels."""
    if transform is None and (len(setup.input_shape) != 3 or setup.dense):
        found = "the output is dense" if setup.dense else f"a sample is {list(setup.input_shape)}"
        raise tte.TTEError(
            f"{method} augments images [C, H, W] that have one label each, and {found}; "
            "give it a transform= that suits your data"
        )


def view(step: tte.Step, transform: Transform, inputs: Tensor) -> Tensor:
    """One random view, which follows from the adapter's seed."""
    with step.seeded():
        return transform(inputs.float().clone() if inputs.is_floating_point() else inputs.clone())


def roid_view(images: Tensor) -> Tensor:
    """Colour jitter, a small affine warp and a flip. One draw serves the whole batch."""
    return _warp(_jitter(images), "reflect")


def cotta_view(images: Tensor) -> Tensor:
    """The same with a repeated edge, a slight blur and a little noise."""
    from torchvision.transforms import v2

    images = _warp(_jitter(images), "edge")
    if min(images.shape[2:]) > 2:  # The blur reflects two pixels at each edge.
        images = v2.GaussianBlur(5, (0.001, 0.5))(images)
    # One noise for all images, so that a view depends on no other row, nor on the number of ranks.
    noise = v2.GaussianNoise(sigma=0.005, clip=False)
    return _as_pixels(lambda pixels: pixels + noise(torch.zeros_like(pixels[:1])), images)


def memo_view(images: Tensor) -> Tensor:
    """A random crop at the input's size, a flip and a mild AugMix."""
    from torchvision.transforms import v2

    crop, flip = v2.RandomResizedCrop(images.shape[2:]), v2.RandomHorizontalFlip()
    return _as_pixels(v2.AugMix(severity=2, all_ops=False, fill=0.5), flip(crop(images)))


def _jitter(images: Tensor) -> Tensor:
    from torchvision.transforms.v2 import functional as F

    changes = [
        partial(_unclipped, F.adjust_brightness, _uniform(0.6, 1.4)),
        partial(_unclipped, F.adjust_contrast, _uniform(0.7, 1.3)),
        partial(_unclipped, F.adjust_saturation, _uniform(0.5, 1.5)),
        partial(F.adjust_hue, hue_factor=_uniform(-0.06, 0.06)),
        partial(F.adjust_gamma, gamma=_uniform(0.7, 1.3)),
    ]
    for place in torch.randperm(len(changes)):
        images = _as_pixels(changes[place], images)
    return images


def _unclipped(adjust: Callable[[Tensor, float], Tensor], factor: float, pixels: Tensor) -> Tensor:
    """`adjust` is linear in its factor until it clips, which it never does at 0."""
    return adjust(pixels, 0.0).lerp(pixels, factor)


def _warp(images: Tensor, padding: str) -> Tensor:
    """The shift of up to 1/8 of a side is the authors' 1/16 of a side that is padded to twice."""
    from torchvision.transforms import v2
    from torchvision.transforms.v2 import functional as F

    size = height, width = list(images.shape[2:])
    shift = [_uniform(-side / 8, side / 8) for side in (width, height)]
    padded = F.pad(images, [width // 2, height // 2], padding_mode=padding)
    warped = F.affine(
        padded, _uniform(-15, 15), shift, _uniform(0.9, 1.1), [0.0], v2.InterpolationMode.BILINEAR
    )
    return v2.RandomHorizontalFlip()(F.center_crop(warped, size))


def _as_pixels(change: Transform, images: Tensor) -> Tensor:
    """Apply `change` in [0, 1]. Channels that cannot be RGB count as separate grey images."""
    darkest = images.amin((1, 2, 3), keepdim=True)
    span = images.amax((1, 2, 3), keepdim=True) - darkest
    pixels = (images - darkest).div_(span.clamp_min(1e-30))
    changed = change(pixels if images.shape[1] in (1, 3) else pixels.unsqueeze(2))
    return torch.addcmul(darkest, changed.reshape(images.shape), span)


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand(()))
