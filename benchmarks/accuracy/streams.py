"""The streams: those that the defaults were tuned and validated on, and those held out of both."""

from dataclasses import dataclass
from typing import Literal

Half = Literal["tuning", "validation", "held-out", "onset"]
Order = Literal["shuffled", "by class", "skewed"]


@dataclass(frozen=True)
class Stream:
    half: Half
    model: str
    side: int
    """Of the model's input, in pixels."""
    images: str
    shifts: str
    """Corruptions, each of which takes an equal part of the stream, in turn."""
    order: Order
    """In a skewed stream, each class is about half as common as the one before."""
    batch_size: int
    samples: int
    clean: bool = False
    """Whether these are images like those that the model was fitted on, at the same size."""

    @property
    def name(self) -> str:
        shifts = self.shifts.replace(" ", "+")
        return f"{self.model}/{self.images}/{shifts}/{self.order}/{self.batch_size}"


def _half(half: Half, *rows: tuple) -> list[Stream]:
    return [Stream(half, *row) for row in rows]


CLEAN = True
TUNING = _half(
    "tuning",
    ("vit", 112, "tiny-imagenet", "none", "by class", 64, 2000),
    ("vit", 112, "tiny-imagenet", "contrast", "shuffled", 8, 1600),
    ("vit", 112, "pacs-cartoon", "none", "shuffled", 1, 500),
    ("vit", 112, "pacs-photo", "none", "by class", 8, 560, CLEAN),
    ("convnext", 96, "tiny-imagenet", "blur noise none", "shuffled", 64, 1920),
    ("convnext", 128, "photos", "noise", "shuffled", 8, 1000),
    ("convnext", 96, "pacs-cartoon", "none", "by class", 64, 1000),
    ("resnet18", 96, "tiny-imagenet", "none", "shuffled", 64, 1000),
    ("resnet18", 96, "pacs-cartoon", "none", "by class", 8, 560),
    ("resnet20", 32, "cifar10", "contrast", "shuffled", 1, 800),
    ("resnet20", 32, "cifar10", "noise", "by class", 64, 2000),
    ("resnet20", 32, "cifar10", "blur", "shuffled", 64, 2000),
    ("resnet20", 32, "cifar10", "none", "by class", 8, 2000, CLEAN),
    ("resnet20", 32, "cifar10", "noise none contrast blur", "skewed", 8, 2400),
    ("regnet", 224, "photos", "none haze", "shuffled", 8, 2000),
    ("regnet", 224, "photos", "none posterisation", "shuffled", 64, 2000),
    ("regnet", 128, "pacs-photo", "none none", "by class", 8, 1120, CLEAN),
    ("resnet20", 32, "cifar10", "none banding", "by class", 8, 4000),
    ("resnet20", 32, "cifar10", "none haze", "skewed", 64, 4000),
    ("resnet20", 32, "cifar10", "none posterisation", "shuffled", 8, 4000),
    ("resnet20", 32, "cifar10", "none none", "by class", 8, 4000, CLEAN),
    ("resnet20", 32, "cifar10", "fog", "skewed", 64, 4000),
    ("convnext", 96, "pacs-photo", "noise", "skewed", 64, 3000),
)
VALIDATION = _half(
    "validation",
    ("vit", 112, "tiny-imagenet", "fog", "by class", 64, 2000),
    ("vit", 112, "photos", "impulses", "shuffled", 8, 1000),
    ("vit", 112, "pacs-sketch", "none", "shuffled", 1, 500),
    ("vit", 224, "photos", "none", "shuffled", 64, 256, CLEAN),
    ("convnext", 96, "tiny-imagenet", "jpeg darkness motion", "by class", 8, 1800),
    ("convnext", 96, "pacs-sketch", "none", "skewed", 64, 1000),
    ("resnet18", 96, "photos", "fog", "shuffled", 8, 800),
    ("resnet18", 96, "pacs-sketch", "none", "by class", 64, 700),
    ("mobilenet", 128, "tiny-imagenet", "darkness", "by class", 64, 2000),
    ("mobilenet", 224, "photos", "none", "shuffled", 8, 1000, CLEAN),
    ("resnet20", 32, "cifar10", "fog", "shuffled", 1, 800),
    ("resnet20", 32, "cifar10", "impulses", "shuffled", 64, 2000),
    ("resnet20", 32, "cifar10", "none", "by class", 64, 2000, CLEAN),
    ("resnet20", 32, "cifar10", "motion none darkness jpeg", "by class", 8, 2400),
)
HELD_OUT = _half(
    "held-out",
    ("vit", 112, "tiny-imagenet", "pixelation", "by class", 64, 2000),
    ("vit", 112, "photos", "speckle", "shuffled", 8, 1000),
    ("deit", 112, "tiny-imagenet", "glare", "shuffled", 8, 1600),
    ("deit", 112, "pacs-sketch", "none", "shuffled", 1, 500),
    ("deit", 224, "photos", "none", "shuffled", 64, 256, CLEAN),
    ("convnext", 96, "tiny-imagenet", "ripples tint zoom", "by class", 8, 1800),
    ("convnext", 128, "pacs-photo", "snow", "skewed", 64, 1000),
    ("resnet18", 96, "photos", "snow", "shuffled", 8, 800),
    ("resnet18", 224, "photos", "none", "shuffled", 8, 400, CLEAN),
    ("mobilenet", 128, "pacs-cartoon", "none", "by class", 64, 700),
    ("mobilenet", 128, "tiny-imagenet", "speckle", "by class", 64, 2000),
    ("resnet20", 32, "cifar10", "glare", "shuffled", 1, 800),
    ("resnet20", 32, "cifar10", "ripples", "shuffled", 64, 2000),
    ("resnet20", 32, "cifar10", "none", "skewed", 64, 2000, CLEAN),
    ("resnet20", 32, "cifar10", "snow none zoom pixelation", "by class", 8, 2400),
)
# Held out too. Each starts clean, as a deployed model's does.
ONSET = _half(
    "onset",
    ("deit", 224, "photos", "none blocks", "shuffled", 8, 1600),
    ("convnext", 128, "pacs-photo", "none smear", "skewed", 64, 4000),
    ("mobilenet2", 224, "photos", "none blocks", "shuffled", 8, 2000),
    ("mobilenet2", 224, "photos", "none halo", "shuffled", 64, 2000),
    ("mobilenet2", 128, "pacs-photo", "none none", "by class", 8, 1120, CLEAN),
    ("resnet20", 32, "cifar10", "none smear", "skewed", 64, 8000),
    ("resnet20", 32, "cifar10", "none halo", "by class", 8, 4000),
    ("resnet20", 32, "cifar10", "none blocks", "shuffled", 8, 4000),
    ("resnet20", 32, "cifar10", "none none", "by class", 32, 4000, CLEAN),
)
STREAMS = TUNING + VALIDATION + HELD_OUT + ONSET
