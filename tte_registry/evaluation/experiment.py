"""Turning settings into the objects of a run: the model, the stream, the loader, the adapter."""

import math
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tte_registry as tte
from tte_registry.data.classes import Classes, is_imagenet_subset
from tte_registry.data.loader import Loader
from tte_registry.data.protocols import Protocol
from tte_registry.data.streams import Stream
from tte_registry.errors import TTEError, require_choice
from tte_registry.evaluation.devices import resolve_device
from tte_registry.evaluation.fingerprint import Fingerprint, fingerprint
from tte_registry.evaluation.inputs import Inputs
from tte_registry.evaluation.models import load_model
from tte_registry.evaluation.results import note_skipped
from tte_registry.evaluation.settings import SORTED, Resources, Settings
from tte_registry.registry import describe

#: In one batch of inputs: 4 GiB of float32, or 7,133 colour images of 224 pixels a side.
MAX_BATCH_VALUES = 2**30


class Experiment:
    """Checks that the settings, the data and the model fit together, before anything runs."""

    def __init__(self, settings: Settings, resources: Resources) -> None:
        self.settings, self.resources = settings, resources
        # The quick checks come before the model, which may have to be downloaded.
        self._known_options = tte.method_options(settings.method)
        for name in settings.options:
            require_choice(f"{settings.method} option", name, self._known_options)
        self._ensemble = _ensemble(settings)
        self.inputs = Inputs(settings)
        self.device = resolve_device(resources.device)

        self.loaded = load_model(settings.model, settings.weights)
        self.model = self.loaded.module.to(self.device)
        self.loader = Loader(
            self.loaded.preprocessing_for(settings),
            settings.batch_size or settings.protocol.batch_size,
            self.device,
            _default_workers(self.device) if resources.workers is None else resources.workers,
        )
        #: The reason for each file that `batches` could not read.
        self.skipped_files: dict[str, str] = {}
        self.classes = self._classes()
        self.stream = Stream(
            self.inputs.segments,
            settings.protocol,
            None if settings.unlabelled else self.classes,
            settings.seed,
            settings.limit,
            settings.imbalance,
            settings.block_size,
            settings.dirichlet_delta,
        )
        lengths = [self.stream.length(segment) for segment in self.stream.segments]
        self.total, self.largest_batch = sum(lengths), min(max(lengths), self.loader.batch_size)
        size = self.loader.preprocessing.input_size
        if self.largest_batch > (most := MAX_BATCH_VALUES // math.prod(size)):
            raise TTEError(f"a batch can hold up to {most:,} images of {size}: lower batch_size")
        #: The model's classes that compete, in the order of the adapter's logits.
        self.columns = self._columns()
        self.clean = None
        if clean := self.inputs.clean:
            self.clean = Stream([clean], Protocol(), self.classes, settings.seed, settings.limit)
        if self.clean and set(self.columns).isdisjoint(self.clean.samples(0).label.tolist()):
            raise TTEError(
                f"nothing to score in {settings.clean}: clean images need to be in the folders "
                "of classes that compete"
            )

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.settings, self.loaded, self.inputs)

    def adapter(self) -> tte.Adapter:
        """A new adapter with the settings' method, options and ensemble."""
        settings = self.settings
        options: dict[str, Any] = dict(settings.options)
        if "source" in self._known_options and self.inputs.source:
            source = Stream([self.inputs.source], Protocol(), None, settings.seed)
            options["source"] = _Unlabelled(lambda: self.batches(source, folder=settings.source))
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
            "budget": settings.budget,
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
        digests = self.fingerprint._asdict()
        whole = digests.pop("whole")
        return {
            "data": {
                "layout": self.inputs.dataset.layout,
                "generated": self.inputs.dataset.generated,
                "classes": len(self.columns),
            },
            "weights": self.loaded.title,
            "preprocessing": self.loader.preprocessing.describe(),
            "protocol": asdict(self.settings.protocol) | {"batch_size": self.loader.batch_size},
            "settings": self.settings.to_json(),
            "device": torch.cuda.get_device_name(self.device) if on_gpu else str(self.device),
            "threads": torch.get_num_threads(),
            "versions": {"python": platform.python_version()} | {n: version(n) for n in libraries},
            "digests": digests,
            "fingerprint": whole,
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
        if logits.ndim != 2 or probe.settings["task"] != "Classification":
            raise TTEError(
                f"a run scores one class for each image, but for one image the model gives "
                f"scores of shape {tuple(logits.shape)}, for the task {probe.settings['task']}"
            )
        count = logits.shape[1]
        if self.settings.classes == SORTED:
            in_table = self.settings.labels is not None
            return Classes.in_sorted_order(self.inputs.class_names, count, in_table=in_table)
        if isinstance(self.settings.classes, Path):
            return Classes.from_file(self.settings.classes, count)
        names = self.loaded.class_names
        return Classes(count, names if names and len(names) == count else None)

    def _columns(self) -> list[int]:
        names = self.inputs.class_names
        restrict = self.settings.restrict_classes
        if restrict is None:
            restrict = is_imagenet_subset(self.settings.data, names)
        if not restrict:
            return list(range(self.classes.count))
        present = sorted({self.classes.label(name) for name in names})
        if len(present) < 2:
            raise TTEError(f"restricting needs at least 2 classes, not {len(present)}")
        return present


@dataclass(frozen=True)
class _Unlabelled:
    """A stream's batches without labels. Unlike a generator, it can be read again."""

    read: Callable[[], Iterator[tuple[Tensor, Tensor]]]

    def __iter__(self) -> Iterator[Tensor]:
        return (inputs for inputs, _ in self.read())


def _default_workers(device: torch.device) -> int:
    # On a CPU the network has every core already, and decoding is a small part of the time.
    return 0 if device.type == "cpu" else min(8, (os.cpu_count() or 1) - 1)


def _ensemble(settings: Settings) -> tte.Ensemble | bool:
    options: dict[str, Any] = settings.ensemble_options
    for name in options:
        require_choice("ensemble option", name, asdict(tte.Ensemble()))
    if settings.ensemble == "off":
        return False
    return replace(
        tte.Ensemble.paper() if settings.ensemble == "paper" else tte.Ensemble(), **options
    )
