"""Turning settings into the objects of a run: the model, the stream, the loader, the adapter."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tte_registry as tte
from tte_registry.data.classes import Classes, is_imagenet_subset
from tte_registry.data.datasets import Dataset
from tte_registry.data.loader import Loader
from tte_registry.data.protocols import Protocol
from tte_registry.data.streams import Segment, Stream, plan_segments
from tte_registry.errors import TTEError, require_choice
from tte_registry.evaluation.models import (
    describe_weights,
    load_model,
    model_files,
    preprocessing_for,
)
from tte_registry.evaluation.results import note_skipped
from tte_registry.evaluation.settings import Resources, Settings
from tte_registry.registry import describe


class Experiment:
    """Checks that the settings, the data and the model fit together, before anything runs."""

    def __init__(self, settings: Settings, resources: Resources) -> None:
        self.settings = settings
        # The quick checks come before the model, which may have to be downloaded.
        self._known_options = tte.method_options(settings.method)
        for name in settings.options:
            require_choice(f"{settings.method} option", name, self._known_options)
        self._ensemble = _ensemble(settings)
        self.open_dataset = cache(Dataset)  # Each folder is listed once.
        self.dataset = self.open_dataset(settings.data)
        segments = _segments(settings, self.dataset)
        self.device = resolve_device(resources.device)

        self.model = load_model(settings.model, settings.weights).to(self.device)
        self.loader = Loader(
            preprocessing_for(self.model, settings),
            settings.batch_size or settings.protocol.batch_size,
            self.device,
            _default_workers(self.device) if resources.workers is None else resources.workers,
        )
        #: The reason for each file that `batches` could not read.
        self.skipped_files: dict[str, str] = {}
        self.classes = self._classes()
        self.stream = Stream(
            segments,
            settings.protocol,
            None if settings.unlabelled else self.classes,
            settings.seed,
            settings.limit,
            settings.imbalance,
            settings.block_size,
            settings.dirichlet_delta,
        )
        self.total = len(self.stream)
        #: The model's classes that compete, in the order of the adapter's logits.
        self.columns = self._columns(segments)
        self.clean = self._side_stream(settings.clean, self.classes, settings.limit)
        if self.clean and set(self.columns).isdisjoint(self.clean.samples(0).label.tolist()):
            raise TTEError(
                f"nothing to score in {settings.clean}: clean images need to be in the folders "
                "of classes that compete"
            )

    def adapter(self) -> tte.Adapter:
        """A new adapter with the settings' method, options and ensemble."""
        settings = self.settings
        options: dict[str, Any] = dict(settings.options)
        if "source" in self._known_options and (source := self._side_stream(settings.source)):
            options["source"] = _Inputs(lambda: self.batches(source, folder=settings.source))
        adapt = partial(self.adapt, settings.method, **options)
        if settings.ensemble == "auto":
            # `adapt` refuses an Ensemble that the method cannot take, so let it decide first.
            adapter = adapt(ensemble=None)
            if not (settings.ensemble_options and adapter.settings["ensemble"]):
                return adapter
        return adapt(ensemble=self._ensemble)

    def adapt(self, method: str | tte.Method, **options: Any) -> tte.Adapter:
        """`tte.adapt` on this model, with the settings that hold for any method."""
        settings = self.settings
        shared: dict[str, Any] = {
            "lr": settings.lr,
            "seed": settings.seed,
            "precision": settings.precision,
            "backend": settings.backend,
            "norm_stats": settings.norm_stats,
            "episodic": settings.protocol.episodic,
            "compile": settings.compile,
            "classes": self.columns if len(self.columns) < self.classes.count else None,
        }
        return tte.adapt(self.model, method, **shared | options)

    def batches(
        self, stream: Stream, position: int = 0, folder: Path | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """(inputs, labels) of one segment. `folder` is where it lies, if not in the data."""
        on_skipped = partial(note_skipped, self.skipped_files, folder=folder)
        return self.loader.labelled_batches(stream, position, on_skipped)

    def provenance(self) -> dict[str, Any]:
        """What a reader needs in order to know why a figure differs from theirs."""
        on_gpu = self.device.type == "cuda"
        libraries = ("tte-registry", "torch", "timm", "pillow", "numpy")
        return {
            "data": {
                "layout": self.dataset.layout,
                "generated": self.dataset.generated,
                "classes": len(self.columns),
            },
            "weights": describe_weights(self.model, self.settings),
            "preprocessing": asdict(self.loader.preprocessing),
            "protocol": asdict(self.settings.protocol) | {"batch_size": self.loader.batch_size},
            "settings": self.settings.to_json(),
            "device": torch.cuda.get_device_name(self.device) if on_gpu else str(self.device),
            "threads": torch.get_num_threads(),
            "versions": {"python": platform.python_version()} | {n: version(n) for n in libraries},
        }

    def _classes(self) -> Classes:
        size = self.loader.preprocessing.input_size
        probe = tte.adapt(self.model, "source")
        try:
            logits = probe.predict(torch.zeros(1, *size, device=self.device))
        except TTEError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            raise TTEError(
                f"the model cannot take images of shape {size} (see --image-size, and --mean "
                f"for grey): {describe(error)}"
            ) from error
        if logits.ndim != 2:
            raise TTEError(
                f"a run scores one class for each image, but for one image the model gives "
                f"logits of shape {tuple(logits.shape)}"
            )
        count = logits.shape[1]
        if self.settings.classes:
            return Classes.from_file(self.settings.classes, count)
        names = getattr(self.model, "pretrained_cfg", {}).get("label_names")
        return Classes(count, names if isinstance(names, list) and len(names) == count else None)

    def _columns(self, segments: list[Segment]) -> list[int]:
        folders = {name for _, domains in segments for domain in domains for name in domain.folders}
        restrict = self.settings.restrict_classes
        if restrict is None:
            restrict = is_imagenet_subset(self.settings.data, folders)
        if not restrict:
            return list(range(self.classes.count))
        present = sorted({self.classes.label(name) for name in folders})
        if len(present) < 2:
            raise TTEError(f"restricting needs at least 2 class folders, not {len(present)}")
        return present

    def _side_stream(
        self, folder: Path | None, classes: Classes | None = None, limit: int | None = None
    ) -> Stream | None:
        if folder is None:
            return None
        [pooled] = plan_segments(self.open_dataset(folder), Protocol(schedule="mixed"))
        segment = Segment(str(folder), pooled.domains)
        return Stream([segment], Protocol(), classes, self.settings.seed, limit)


@dataclass(frozen=True)
class _Inputs:
    """A stream's batches without labels. Unlike a generator, it can be read again."""

    read: Callable[[], Iterator[tuple[Tensor, Tensor]]]

    def __iter__(self) -> Iterator[Tensor]:
        return (inputs for inputs, _ in self.read())


def resolve_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        choices = ", ".join(["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))])
        raise TTEError(f"device {name!r} is not available; choose from {choices}") from error
    return device


def _default_workers(device: torch.device) -> int:
    # On a CPU the network has every core already, and decoding is a small part of the time.
    return 0 if device.type == "cpu" else min(8, (os.cpu_count() or 1) - 1)


def folder_name(settings: Settings, open_dataset: Callable[[Path], Dataset] = Dataset) -> str:
    name = re.sub(r"[^\w+-]", "_", f"{settings.stream}-{settings.method}"[:80], flags=re.ASCII)
    return f"{name}-{fingerprint(settings, open_dataset)}"


def fingerprint(settings: Settings, open_dataset: Callable[[Path], Dataset] = Dataset) -> str:
    """A digest of all that a result depends on: settings, local files, listings and version."""
    dataset = open_dataset(settings.data)
    segments = _segments(settings, dataset)
    for folder in filter(None, [settings.clean, settings.source]):
        segments += plan_segments(open_dataset(folder), Protocol())
    listings = [domain.checksum() for segment in segments for domain in segment.domains]
    described = [version("tte-registry"), settings.to_json(), dataset.generated, listings]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for path in [*model_files(settings), settings.classes]:
        if path and path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _segments(settings: Settings, dataset: Dataset) -> list[Segment]:
    return plan_segments(dataset, settings.protocol, settings.corruptions, settings.severity)


def _ensemble(settings: Settings) -> tte.Ensemble | bool:
    options: dict[str, Any] = settings.ensemble_options
    for name in options:
        require_choice("ensemble option", name, asdict(tte.Ensemble()))
    if settings.ensemble == "off":
        return False
    return replace(
        tte.Ensemble.paper() if settings.ensemble == "paper" else tte.Ensemble(), **options
    )
