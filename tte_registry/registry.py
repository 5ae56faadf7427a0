"""Finds the installed methods, and turns "deyo+come" and its options into instances."""

import inspect
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from tte_registry.engine.hooks import NamedMethod, checked_manager, has_loss
from tte_registry.errors import TTEError
from tte_registry.hookspecs import PROJECT, PluginHooks
from tte_registry.method import Method

logger = logging.getLogger(PROJECT)

DISABLE_VARIABLE = "TTE_REGISTRY_DISABLE"

MethodPart = str | Method | type[Method]
MethodSpec = MethodPart | Sequence[MethodPart]


@dataclass(frozen=True)
class Entry:
    name: str
    method: type[Method]
    distribution: str


@dataclass(frozen=True)
class Failure:
    plugin: str
    distribution: str
    cause: str

    def __str__(self) -> str:
        return f"plugin {self.plugin!r} of {self.distribution} failed to load: {self.cause}"


class Registry:
    """The methods of some entry points. One that fails is recorded, and spoils no other."""

    def __init__(self, points: Iterable[EntryPoint], disabled: Iterable[str] = ()) -> None:
        self.entries: dict[str, list[Entry]] = defaultdict(list)
        self.failures: list[Failure] = []
        switched_off = {_normalise(name) for name in disabled}
        for point in points:
            distribution = point.dist.name if point.dist else point.module
            if switched_off & {_normalise(point.name), _normalise(distribution)}:
                continue
            try:
                methods = _registered_methods(point)
            except (Exception, SystemExit) as error:
                cause = " ".join(f"{type(error).__name__}: {error}".split())
                self.failures.append(Failure(point.name, distribution, cause))
                logger.warning("%s", self.failures[-1])
                continue
            for name, method in methods.items():
                self.entries[name].append(Entry(name, method, distribution))

    def names(self) -> list[str]:
        return sorted(self.entries)

    def find(self, name: str) -> type[Method]:
        if name not in self.entries:
            failures = "".join(f"; {failure}" for failure in self.failures)
            choices = ", ".join(self.names()) or "none: no plugin is installed"
            raise TTEError(f"unknown method {name!r}; choose from {choices}{failures}")
        entries = self.entries[name]
        if len(entries) > 1:
            owners = " and ".join(sorted(entry.distribution for entry in entries))
            raise TTEError(
                f"method {name!r} is registered by {owners}; "
                f"uninstall one, or name it in {DISABLE_VARIABLE}"
            )
        return entries[0].method


def _normalise(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _registered_methods(point: EntryPoint) -> dict[str, type[Method]]:
    answers = checked_manager(PluginHooks, point.load(), point.name).hook.tte_register_methods()
    if not answers:
        raise TTEError("it has no tte_register_methods hook that returns its methods")
    methods = {name: method for answer in answers for name, method in answer.items()}
    for name, method in methods.items():
        if not (isinstance(method, type) and issubclass(method, Method)):
            raise TTEError(f"{name!r} is registered as {method!r}, not as a subclass of Method")
        if "+" in name:
            raise TTEError(f"the name {name!r} contains '+', which combines methods")
    return methods


@cache
def installed() -> Registry:
    """The registry of this environment, read on first use."""
    return Registry(entry_points(group=PROJECT), os.environ.get(DISABLE_VARIABLE, "").split(","))


def list_methods() -> list[str]:
    """The names of the installed methods."""
    return installed().names()


def method_options(method: MethodSpec) -> dict[str, Any]:
    """The options that `adapt` passes on to `method`, with their defaults."""
    return {name: value for _, part in _parts(method) for name, value in _options(part).items()}


def create_methods(method: MethodSpec, options: Mapping[str, Any]) -> list[NamedMethod]:
    """Instantiate each part of `method`, giving an option to every part that takes it."""
    parts = _parts(method)
    label = "+".join(name for name, _ in parts)
    known = method_options(method)
    for option in options:
        if option not in known:
            choices = f"choose from {', '.join(known)}" if known else "it takes none"
            raise TTEError(f"unknown option {option!r} for {label}; {choices}")
    for option, default in known.items():
        if default is inspect.Parameter.empty and option not in options:
            raise TTEError(f"{label} needs the option {option!r}")

    methods = []
    for name, part in parts:
        if isinstance(part, Method):
            methods.append(NamedMethod(name, part, {}))
        else:
            given = {option: options[option] for option in _options(part) if option in options}
            methods.append(NamedMethod(name, part(**given), _options(part) | given))
    hosts = [named.method.host for named in methods if named.method.host]
    if hosts and not any(has_loss(named) for named in methods):
        methods.insert(0, NamedMethod(hosts[0].__name__, hosts[0](), {}))
    return methods


def _parts(method: MethodSpec) -> list[tuple[str, Method | type[Method]]]:
    if isinstance(method, str):
        return [(name, installed().find(name)) for name in map(str.strip, method.split("+"))]
    if isinstance(method, Method):
        return [(type(method).__name__, method)]
    if isinstance(method, type) and issubclass(method, Method):
        return [(method.__name__, method)]
    if isinstance(method, list | tuple) and method:
        return [part for item in method for part in _parts(item)]
    raise TTEError(f"a method is a name, a tte.Method or a list of them, not {method!r}")


def _options(part: Method | type[Method]) -> dict[str, Any]:
    if isinstance(part, Method):
        return {}
    _self, *parameters = inspect.signature(part.__init__).parameters.values()
    return {
        p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
