"""The runs that a sweep is to make, and the TOML file that lists them."""

import itertools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tte_registry.data.files import read_text
from tte_registry.errors import TTEError
from tte_registry.evaluation.settings import Settings, merge

#: Each list of a sweep file, and the setting that a plain value in it stands for.
_AXES = {"models": "model", "streams": "stream", "methods": "method", "seeds": "seed"}
_PATHS = ("data", "classes", "weights", "clean", "source")
_WINDOWS_HINT = "write a Windows path in 'single quotes', or with /"


@dataclass(frozen=True)
class Job:
    settings: Settings
    #: The row's name in reports; by default the method's.
    label: str | None = None
    #: Published accuracy by domain, and under "mean"; shown beside the measured one.
    published: dict[str, float] = field(default_factory=dict)
    #: The model and data that those figures belong to.
    published_for: str | None = None

    def __str__(self) -> str:
        settings = self.settings
        name = self.label or f"{settings.method} (ensemble {settings.ensemble})"
        return f"{name}, {settings.model}, {settings.stream}, seed {settings.seed}"


def read_sweep(path: Path, overrides: Mapping[str, Any] | None = None) -> list[Job]:
    """Every combination of a TOML file's models, streams, methods and seeds."""
    text = read_text(path)
    try:
        shared = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = f"; {_WINDOWS_HINT}" if "\\" in text else ""
        raise TTEError(f"{path} is not valid TOML: {error}{hint}") from error
    try:
        if (version := shared.pop("format", 1)) != 1:
            raise TTEError(f"this release reads sweep format 1, not {version!r}")
        axes = [_axis(name, shared.pop(name)) for name in _AXES if name in shared]
        return [
            _job(merge(_beside(path, merge(shared, *layers)), overrides or {}))
            for layers in itertools.product(*axes)
        ]
    except TTEError as error:
        raise TTEError(f"{path}: {error}") from error


def _axis(name: str, entries: object) -> list[dict[str, Any]]:
    if not isinstance(entries, list) or not entries:
        raise TTEError(f"{name} must be a list with at least one entry, not {entries!r}")
    return [entry if isinstance(entry, dict) else {_AXES[name]: entry} for entry in entries]


def _beside(file: Path, values: dict[str, Any]) -> dict[str, Any]:
    """A relative path starts at the sweep file, and either kind of slash will do."""

    def located(written: str) -> str:
        if not set(written).isdisjoint("\b\t\n\f\r"):  # "data\test" is valid TOML, with a tab.
            raise TTEError(f"the path {written!r} holds a control character: {_WINDOWS_HINT}")
        return str(file.parent.resolve() / Path(written.replace("\\", "/")).expanduser())

    for name in _PATHS:
        if isinstance(values.get(name), str):
            values[name] = located(values[name])
    model = str(values.get("model"))
    if model.endswith(".safetensors"):
        values["model"] = located(model)
    elif model.startswith("local-dir:"):
        values["model"] = "local-dir:" + located(model.removeprefix("local-dir:"))
    return values


def _job(values: dict[str, Any]) -> Job:
    label = values.pop("label", None)
    return Job(Settings.parse(values), None if label is None else str(label))
