"""From an image file, as people have them, to a model's input."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, create_transform
from torch import Tensor

from tte_registry.errors import TTEError

MAX_PIXELS = 80_000_000
# Resizing goes by the short side, so a thin strip would grow far past MAX_PIXELS.
MAX_ASPECT_RATIO = 200

# Pillow cannot read HEIC. It is listed so that such photos are reported rather than overlooked.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
_DECODERS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


class UnreadableImage(TTEError):
    """One file cannot be used; the message says why."""


def open_rgb(path: Path) -> Image.Image:
    """Decode a file as a viewer shows it: upright, 8-bit RGB, transparency over white."""
    too_large = f"larger than the limit of {MAX_PIXELS:,} pixels"
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_DECODERS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(too_large)
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise UnreadableImage(f"more than {MAX_ASPECT_RATIO} times as long as it is wide")
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Image.DecompressionBombError as error:
        raise UnreadableImage(too_large) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"not an image in one of {', '.join(_DECODERS)}") from error
    except Exception as error:  # A damaged file can make a decoder raise nearly anything.
        raise UnreadableImage(str(error)) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise UnreadableImage("floating-point pixels have no known range")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop and normalise, under timm's names. The defaults are the ImageNet custom."""

    input_size: tuple[int, int, int] = (3, 224, 224)
    interpolation: str = "bilinear"
    crop_pct: float = 0.875
    crop_mode: str = "center"
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD

    def crop(self, image: Image.Image) -> np.ndarray:
        """uint8 [C, H, W]. An image that has the input's size is taken to be cropped already."""
        channels, height, width = self.input_size
        if channels == 1:
            image = image.convert("L")
        if image.size == (width, height):
            return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        return np.asarray(self._resize_and_crop(image))

    def normalise(self, pixels: Tensor) -> Tensor:
        """From [B, C, H, W] in 0..255 to the model's float32 input, on the same device."""
        mean, std = (
            torch.tensor(values).view(-1, 1, 1).to(pixels.device, non_blocking=True)
            for values in (self.mean, self.std)
        )
        return pixels.div(255).sub_(mean).div_(std)

    @cached_property
    def _resize_and_crop(self) -> Callable[[Image.Image], Tensor]:
        return create_transform(
            self.input_size,
            interpolation=self.interpolation,
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
            mean=self.mean,  # the colour of any padding
            use_prefetcher=True,  # stops at uint8
        )
