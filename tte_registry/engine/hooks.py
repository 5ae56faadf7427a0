"""The hooks of one method, or of several combined: registered, checked and called in order."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pluggy
import torch
from torch import Tensor

from tte_registry.errors import TTEError
from tte_registry.hookspecs import PROJECT, MethodHooks
from tte_registry.method import Method


class NamedMethod(NamedTuple):
    name: str
    method: Method
    options: Mapping[str, Any]


class Expect(NamedTuple):
    """The tensor that a hook must return."""

    shape: tuple[int, ...]
    boolean: bool = False
    gradient: bool = False


def hook_names(specs: type) -> list[str]:
    return [name for name in vars(specs) if name.startswith("tte_")]


def checked_manager(specs: type, plugin: object, name: str) -> pluggy.PluginManager:
    """Register `plugin` alone, refusing the mistakes that pluggy would pass over in silence."""
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(specs)
    try:
        manager.register(plugin, name)
    except pluggy.PluginValidationError as error:
        raise TTEError(" ".join(str(error).split())) from error
    for caller in manager.get_hookcallers(plugin) or []:
        if not caller.has_spec():
            known = ", ".join(hook_names(specs))
            raise TTEError(f"{name} implements the unknown hook {caller.name!r}; known: {known}")
        for impl in caller.get_hookimpls():
            if impl.wrapper or impl.hookwrapper:
                raise TTEError(f"{name}.{caller.name} is a wrapper; only plain hooks are called")
            for argument in inspect.signature(impl.function).parameters:
                if argument not in impl.argnames:
                    raise TTEError(
                        f"{name}.{caller.name}: the argument {argument!r} must be positional "
                        "and have no default"
                    )
    for hook in hook_names(specs):
        if hasattr(plugin, hook) and manager.parse_hookimpl_opts(plugin, hook) is None:
            raise TTEError(f"{name}.{hook} would never run: mark it with @tte.hookimpl")
    return manager


def has_loss(named: NamedMethod) -> bool:
    return Hooks([named]).has_loss


class Hooks:
    """Calls each implementation by itself, to stage selection and to name the one that errs."""

    def __init__(self, methods: Sequence[NamedMethod]) -> None:
        self.methods = methods
        self.name = "+".join(named.name for named in methods)
        self._impls: dict[str, list[pluggy.HookImpl]] = {n: [] for n in hook_names(MethodHooks)}
        for name, method, _ in methods:
            relay = checked_manager(MethodHooks, method, name).hook
            for hook, impls in self._impls.items():
                impls += sorted(getattr(relay, hook).get_hookimpls(), key=_definition_order)
        for impls in self._impls.values():
            impls.sort(key=lambda impl: impl.trylast - impl.tryfirst)
        self.has_loss = self.has("tte_loss") or self.has("tte_batch_loss")
        self.owns_step = self.has("tte_step")
        self._check_combination()

    def has(self, hook: str) -> bool:
        return bool(self._impls[hook])

    def takes(self, hook: str, argument: str) -> bool:
        return any(argument in impl.argnames for impl in self._impls[hook])

    def ensemble_refusal(self) -> str | None:
        """Why TTE cannot join, or None if it can."""
        for named in self.methods:
            if named.method.ensemble_refusal:
                return named.method.ensemble_refusal
        if self.owns_step:
            return "it owns its whole step"
        return None if self.has_loss else "it has no loss to which TTE's could be added"

    def answers(self, hook: str, expect: Expect | None = None, **arguments: Any) -> Iterator[Any]:
        """Each implementation's answer. The next runs only once this one has been consumed."""
        for impl in self._impls[hook]:
            answer = impl.function(*(arguments[name] for name in impl.argnames))
            if answer is not None:
                if expect is not None:
                    _check_answer(f"{impl.plugin_name}.{hook}", answer, expect)
                yield answer

    def first(self, hook: str, expect: Expect | None = None, **arguments: Any) -> Any:
        return next(self.answers(hook, expect, **arguments), None)

    def call(self, hook: str, **arguments: Any) -> None:
        for _ in self.answers(hook, **arguments):
            pass

    def _check_combination(self) -> None:
        if len(self.methods) == 1:
            return
        reasons = [
            f"{name} {method.composition_refusal}"
            for name, method, _ in self.methods
            if method.composition_refusal
        ]
        reasons += [f"{impl.plugin_name} owns its whole step" for impl in self._impls["tte_step"]]
        names = [named.name for named in self.methods]
        reasons += [f"{name} appears twice" for name in names if names.count(name) > 1]
        for hook, impls in self._impls.items():
            if len(impls) > 1 and getattr(MethodHooks, hook).tte_registry_spec["firstresult"]:
                owners = " and ".join(impl.plugin_name for impl in impls)
                reasons.append(f"{owners} each decide {hook}, which takes one answer")
        if reasons:
            raise TTEError(f"cannot combine {self.name}: {reasons[0]}")


def _definition_order(impl: pluggy.HookImpl) -> int:
    names = [name for cls in reversed(type(impl.plugin).__mro__) for name in vars(cls)]
    name = impl.function.__name__
    return names.index(name) if name in names else len(names)


def _check_answer(owner: str, answer: object, expect: Expect) -> None:
    if not isinstance(answer, Tensor):
        found = type(answer).__name__
    elif answer.shape != expect.shape or (answer.dtype == torch.bool) != expect.boolean:
        found = f"{str(answer.dtype).removeprefix('torch.')} {list(answer.shape)}"
    elif expect.gradient and not answer.requires_grad:
        found = "a tensor with no gradient"
    else:
        return
    kind = "bool" if expect.boolean else "float"
    gradient = ", with a gradient" if expect.gradient else ""
    raise TTEError(
        f"{owner} must return a {kind} tensor of shape {list(expect.shape)}{gradient}, "
        f"but returned {found}"
    )
