"""A small network and shifted streams of scikit-learn's handwritten digits.

They need no download and train in seconds, yet are hard enough to make a method collapse.
The images are the UCI "Optical Recognition of Handwritten Digits" set (Alpaydin and Kaynak).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

CLASSES = 10
TRAINING_IMAGES = 900
NOISE_STD = 0.38
CONTRAST = 0.3

Shift = Literal["clean", "noise", "contrast"]


@cache
def split(part: Literal["train", "test"]) -> tuple[Tensor, Tensor]:
    """Images [N, 1, 16, 16] in [0, 1], and their labels. The split is always the same."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    images = F.interpolate(images, size=16, mode="bilinear")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    rows = order[:TRAINING_IMAGES] if part == "train" else order[TRAINING_IMAGES:]
    return images[rows], torch.tensor(digits.target)[rows]


def digit_network() -> nn.Sequential:
    """Four convolutions with GroupNorm, mean pooling and a linear head; untrained."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(1, 16, 1), (16, 32, 2), (32, 64, 2), (64, 128, 2)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES))


def train_digit_network(seed: int = 0, epochs: int = 25) -> nn.Sequential:
    """Train `digit_network` on clean digits, leaving the global generator as it was."""
    images, labels = split("train")
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model = digit_network()
        optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
        for _ in range(epochs):
            for rows in torch.randperm(len(images)).split(64):
                F.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
    return model.eval()


@dataclass(frozen=True)
class DigitStream:
    """Held-out digits in runs of one class, with the settings to adapt on them."""

    shift: Shift
    batch_size: int
    lr: float
    run_length: int
    samples: int

    @property
    def name(self) -> str:
        return f"{self.shift}, batch {self.batch_size}, lr {self.lr}, runs of {self.run_length}"

    @property
    def ensemble_options(self) -> dict[str, Any]:
        """Keywords for `Ensemble` that suit a network and a stream this small."""
        ramp_samples = 300 if self.batch_size == 1 else 640
        return {"temperature": 1.0, "dropout": 0.4, "ramp_samples": ramp_samples}

    def batches(self, seed: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (images, labels). Every class has its run before any has a second."""
        generator = torch.Generator().manual_seed(seed)
        images, labels = split("test")
        runs: list[Tensor] = []
        while len(runs) * self.run_length < self.samples:
            for label in torch.randperm(CLASSES, generator=generator):
                members = (labels == label).nonzero()[:, 0]
                draws = torch.randint(len(members), (self.run_length,), generator=generator)
                runs.append(members[draws])
        for rows in torch.cat(runs)[: self.samples].split(self.batch_size):
            yield self._shifted(images[rows], generator), labels[rows]

    def _shifted(self, images: Tensor, generator: torch.Generator) -> Tensor:
        if self.shift == "noise":
            return (images + NOISE_STD * torch.randn(images.shape, generator=generator)).clamp(0, 1)
        if self.shift == "contrast":
            return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, CONTRAST)
        return images


_SHIFTS: tuple[Shift, ...] = ("noise", "contrast")

#: Eight hard streams: very long runs, single images, and two learning rates that are too high.
DIGIT_STREAMS = tuple(
    DigitStream(shift, batch_size, lr, run_length, samples)
    for batch_size, lr, run_length, samples in [
        (32, 0.005, 3200, 32000),
        (1, 0.0003, 300, 3000),
        (32, 0.05, 100, 6400),
        (32, 0.02, 640, 12800),
    ]
    for shift in _SHIFTS
)
