"""Turns a stream's description into a model and labelled images. docs/results.md lists the data."""

import runpy
import zlib
from functools import cache
from pathlib import Path
from types import MethodType
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, ImageNetInfo
from torch import Tensor, nn
from torchvision.io import decode_image
from torchvision.transforms.v2.functional import normalize, resize

from benchmarks.accuracy.shifts import SHIFTS
from benchmarks.accuracy.streams import Stream

MODELS = {
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "deit": "deit_tiny_patch16_224.fb_in1k",
    "convnext": "convnext_atto.d2_in1k",
    "resnet18": "resnet18.a1_in1k",
    "mobilenet": "mobilenetv3_small_100.lamb_in1k",
    "mobilenet2": "mobilenetv2_100.ra_in1k",
    "regnet": "regnety_002.pycls_in1k",
}
VISION_TRANSFORMERS = ("vit", "deit")
SKEW = 0.55


class Material(NamedTuple):
    model: nn.Module
    images: Tensor
    labels: Tensor


def material(data: Path, stream: Stream) -> Material:
    model = _model(data, stream.model, stream.side, stream.images.partition("-")[0])
    files, labels = _listing(data, stream.images, _part(stream))
    generator = torch.Generator().manual_seed(zlib.crc32(stream.name.encode()))
    shifts = stream.shifts.split()
    images, truth = [], []
    for shift in shifts:
        order = _order(labels, stream, stream.samples // len(shifts), generator)
        pixels = _pixels([files[index] for index in order], stream.side)
        images.append(_as_input(SHIFTS[shift](pixels, generator).clamp(0, 1), model, stream.side))
        truth.append(labels[order])
    return Material(model, torch.cat(images), torch.cat(truth))


def clean_sample(data: Path, stream: Stream, count: int) -> Tensor:
    """For the methods that need clean data. None of it is in a held-out stream of CIFAR or PACS."""
    family = stream.images.partition("-")[0]
    name = {"pacs": "pacs-photo", "cifar10": "cifar10"}.get(family, "photos")
    files, _ = _listing(data, name, slice(0, None, 2))
    pixels = _pixels(files[:: len(files) // count][:count], stream.side)
    return _as_input(pixels, _model(data, stream.model, stream.side, family), stream.side)


def _part(stream: Stream) -> slice:
    """Tuning takes every other image of the two large sets. PACS's other photos fit the heads."""
    if stream.images in ("cifar10", "tiny-imagenet"):
        return slice(stream.half != "tuning", None, 2)
    return slice(1, None, 2) if stream.images == "pacs-photo" else slice(None)


def _listing(data: Path, name: str, part: slice) -> tuple[list[Path], Tensor]:
    folder = "cifar10/images" if name == "cifar10" else name.replace("pacs-", "pacs/")
    classes = sorted((data / folder).iterdir())
    pairs = [(file, k) for k, path in enumerate(classes) for file in sorted(path.iterdir())][part]
    return [file for file, _ in pairs], torch.tensor([label for _, label in pairs])


def _order(labels: Tensor, stream: Stream, count: int, generator: torch.Generator) -> Tensor:
    ranks = torch.randperm(int(labels.max()) + 1, generator=generator)[labels]
    if stream.order == "skewed":
        return torch.multinomial(SKEW**ranks, count, replacement=True, generator=generator)
    chosen = torch.randperm(len(labels), generator=generator)[:count]
    return chosen[ranks[chosen].argsort(stable=True)] if stream.order == "by class" else chosen


def _pixels(files: list[Path], side: int) -> Tensor:
    """No larger than the model's input, so that a corruption is not averaged away."""
    images = (decode_image(str(file), "RGB") for file in files)
    return torch.stack([resize(image, [min(side, image.shape[1])] * 2) for image in images]) / 255


def _as_input(pixels: Tensor, model: nn.Module, side: int) -> Tensor:
    recipe = getattr(model, "pretrained_cfg", {})
    mean, std = recipe.get("mean", IMAGENET_DEFAULT_MEAN), recipe.get("std", IMAGENET_DEFAULT_STD)
    return normalize(F.interpolate(pixels, side, mode="bicubic").clamp(0, 1), mean, std)


@cache
@torch.no_grad()
def _model(data: Path, name: str, side: int, family: str) -> nn.Module:
    if name == "resnet20":
        model = runpy.run_path(str(data / "cifar10/resnet.py"))["ResNet"]()
        model.load_state_dict(load_file(data / "cifar10/resnet20.safetensors"))
        model.get_classifier = MethodType(lambda self: self.linear, model)  # As in timm.
        return model.eval()
    size = {"img_size": side} if name in VISION_TRANSFORMERS else {}
    model = timm.create_model(MODELS[name], pretrained=True, **size).eval()
    if family == "tiny":
        wnids = ImageNetInfo().label_names()
        rows = [wnids.index(path.name) for path in sorted((data / "tiny-imagenet").iterdir())]
        head = model.get_classifier()
        _replace_head(model, head.weight[rows], head.bias[rows])
    if family == "pacs":
        files, labels = _listing(data, "pacs-photo", slice(0, None, 2))
        batches = _as_input(_pixels(files, side), model, side).split(64)
        features = [model.forward_head(model.forward_features(b), pre_logits=True) for b in batches]
        fit = LogisticRegression(C=0.1, max_iter=500).fit(torch.cat(features), labels)
        _replace_head(model, torch.tensor(fit.coef_), torch.tensor(fit.intercept_))
    return model.eval()


def _replace_head(model: nn.Module, weight: Tensor, bias: Tensor) -> None:
    model.reset_classifier(len(weight))
    model.get_classifier().load_state_dict({"weight": weight, "bias": bias})
