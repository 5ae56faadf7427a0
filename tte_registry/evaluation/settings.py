"""The settings of one run, shared by the command line, sweep files and the paper's presets."""

from collections.abc import Mapping
from dataclasses import field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)
from pydantic.dataclasses import dataclass

from tte_registry.data.protocols import PROTOCOLS, Protocol
from tte_registry.errors import TTEError, require_choice


def _known_stream(name: str) -> str:
    if name not in PROTOCOLS:
        raise ValueError(f"choose from {', '.join(PROTOCOLS)}")
    return name


def _switch(value: object) -> object:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else value


Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class Settings:
    """Everything that decides a run's result. docs/running.md describes each field."""

    data: Location
    classes: Location | None = None
    unlabelled: bool = False
    restrict_classes: bool | None = None

    model: str
    weights: Location | None = None
    preprocessing: Literal["model", "paper"] = "model"
    image_size: PositiveInt | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[PositiveFloat, ...] | None = None

    stream: Annotated[str, AfterValidator(_known_stream)] = "iid"
    corruptions: tuple[str, ...] = ()
    severity: Annotated[int, Field(ge=1, le=5)] = 5
    batch_size: Annotated[int, Field(ge=1, le=65_536)] | None = None
    limit: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    imbalance: PositiveFloat = 500_000.0
    block_size: PositiveInt | None = None
    dirichlet_delta: PositiveFloat = 0.1
    clean: Location | None = None

    method: str = "deyo"
    options: dict[str, JsonValue] = field(default_factory=dict)
    ensemble: Annotated[Literal["auto", "on", "off", "paper"], BeforeValidator(_switch)] = "auto"
    ensemble_options: dict[str, JsonValue] = field(default_factory=dict)
    source: Location | None = None
    lr: Annotated[float, Field(ge=0)] | None = None
    norm_stats: str = "auto"
    precision: str | None = None
    backend: str = "auto"
    compile: bool = False

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check values that a person wrote, and name the first that is wrong."""
        for name in values:
            require_choice("setting", name, [setting.name for setting in fields(cls)])
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            name, message = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
            if first["type"] == "missing":
                raise TTEError(f"the setting {name!r} is required") from error
            if first["type"] == "tuple_type":
                message = 'give a list, such as ["fog", "snow"] or [0.5]'
            message = message[0].lower() + message[1:]
            raise TTEError(f"{name} cannot be {first['input']!r}: {message}") from error

    @property
    def protocol(self) -> Protocol:
        return PROTOCOLS[self.stream]

    def to_json(self, *, defaults: bool = True) -> dict[str, Any]:
        return _SCHEMA.dump_python(self, mode="json", exclude_defaults=not defaults)


_SCHEMA = TypeAdapter(Settings)


@dataclass(frozen=True)
class Resources:
    """Where and how a run executes. None of it is part of the run's identity."""

    #: None is a GPU if there is one, and otherwise the CPU.
    device: str | None = None
    #: Decoding processes. None is up to 8 beside a GPU, and 0 on a CPU.
    workers: int | None = None
    checkpoint_seconds: float = 60.0


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and the tables of options merge key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            both_tables = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = merged[name] | value if both_tables else value
    return merged
