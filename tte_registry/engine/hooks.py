"""The hooks of one method, or of several combined: registered, checked and called in order."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import pluggy
import torch
from torch import Tensor

from tte_registry.engine.own_parameters import OwnParameters
from tte_registry.errors import TTEError, require_between
from tte_registry.hookspecs import PROJECT, MethodHooks
from tte_registry.method import Method

FUNCTIONS = (FunctionType, MethodType, staticmethod, classmethod)


class NamedMethod(NamedTuple):
    name: str
    method: Method
    options: Mapping[str, Any]


class Expect(NamedTuple):
    """The tensor that a hook must return."""

    shape: tuple[int, ...]
    """-1 admits any length."""
    boolean: bool = False
    gradient: bool = False


def hook_names(specs: type) -> list[str]:
    return [name for name in vars(specs) if name.startswith("tte_")]


def implementations(specs: type, plugin: object, name: str) -> dict[str, list[pluggy.HookImpl]]:
    """Those of a module or a method, by hook and in the order of definition.

    This refuses the mistakes that pluggy would pass over in silence.
    """
    functions = _functions(plugin)
    manager, namespace = pluggy.PluginManager(PROJECT), SimpleNamespace(**functions)
    manager.add_hookspecs(specs)
    try:
        manager.register(namespace, name)
    except pluggy.PluginValidationError as error:
        raise TTEError(" ".join(str(error).split())) from error

    found: dict[str, list[pluggy.HookImpl]] = {hook: [] for hook in hook_names(specs)}
    for attribute, function in functions.items():
        marks = manager.parse_hookimpl_opts(namespace, attribute)
        if marks is None and not attribute.startswith("tte_"):
            continue
        if marks is None:
            raise TTEError(f"{name}.{attribute} would never run: mark it with @tte.hookimpl")
        hook = marks.get("specname") or attribute
        if hook not in found:
            known = ", ".join(found)
            raise TTEError(f"{name} implements the unknown hook {hook!r}; choose from {known}")
        impl = next(
            i for i in getattr(manager.hook, hook).get_hookimpls() if i.function is function
        )
        _check_signature(f"{name}.{attribute}", impl)
        found[hook].append(impl)
    return found


class Hooks:
    """Calls each implementation by itself, to stage selection and to name the one that errs."""

    def __init__(self, methods: Sequence[NamedMethod]) -> None:
        self.methods = methods
        self.own = OwnParameters()
        self.name = "+".join(named.name for named in methods)
        parts = [implementations(MethodHooks, method, name) for name, method, _ in methods]
        self._impls = {
            hook: sorted(
                (impl for part in parts for impl in part[hook]),
                key=lambda impl: impl.trylast - impl.tryfirst,
            )
            for hook in hook_names(MethodHooks)
        }
        self.has_loss = self.has("tte_loss") or self.has("tte_batch_loss")
        self.owns_step = self.has("tte_step")
        self._check_combination()

    def has(self, hook: str) -> bool:
        return bool(self._impls[hook])

    def only_implementing(self, hook: str) -> str | None:
        """The name of a method that has this hook and no other."""
        others = {
            i.plugin_name for name, impls in self._impls.items() if name != hook for i in impls
        }
        return next((i.plugin_name for i in self._impls[hook] if i.plugin_name not in others), None)

    def owners(self, hook: str) -> list[Method]:
        names = {impl.plugin_name for impl in self._impls[hook]}
        return [named.method for named in self.methods if named.name in names]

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
            # A method that owns the step cannot abstain: nothing else would predict.
            if answer is None and hook != "tte_step":
                continue
            if expect is None:
                _check_setting(impl.plugin_name, hook, answer)
            else:
                _check_tensor(impl.plugin_name, hook, answer, expect)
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
        kinds = [type(named.method) for named in self.methods]
        reasons += [
            f"{name} appears twice"
            for name, method, _ in self.methods
            if kinds.count(type(method)) > 1
        ]
        for hook, impls in self._impls.items():
            if len(impls) > 1 and getattr(MethodHooks, hook).tte_registry_spec["firstresult"]:
                owners = " and ".join(impl.plugin_name for impl in impls)
                reasons.append(f"{owners} each decide {hook}, which takes one answer")
        if reasons:
            raise TTEError(f"cannot combine {self.name}: {reasons[0]}")


def _functions(plugin: object) -> dict[str, Callable[..., Any]]:
    """Bound, in the order of definition. No property is read: it may need `tte_setup` first."""
    scopes = [*reversed(type(plugin).__mro__), plugin]
    definitions = {name: value for scope in scopes for name, value in vars(scope).items()}
    return {
        name: getattr(plugin, name)
        for name, value in definitions.items()
        if isinstance(value, FUNCTIONS) and not name.startswith("__")
    }


def _check_signature(owner: str, impl: pluggy.HookImpl) -> None:
    if impl.wrapper or impl.hookwrapper:
        raise TTEError(f"{owner} is a wrapper; only plain hooks are called")
    for argument in inspect.signature(impl.function).parameters:
        if argument not in impl.argnames:
            raise TTEError(
                f"{owner}: the argument {argument!r} must be positional and have no default"
            )


def _check_setting(name: str, hook: str, answer: object) -> None:
    if hook == "tte_statistics":
        require_between(f"the answer of {name}.{hook}", answer, 0, 1)
    if hook == "tte_parameters" and (isinstance(answer, str) or not isinstance(answer, Iterable)):
        raise TTEError(f"{name}.{hook} must return a sequence of names, but returned {answer!r}")
    if hook == "tte_parameters" and isinstance(answer, Mapping):
        for parameter, factor in answer.items():
            require_between(f"the factor of {parameter!r} in {name}.{hook}", factor, 0, 10_000)


def _fits(shape: Sequence[int], expected: Sequence[int]) -> bool:
    pairs = zip(shape, expected, strict=False)
    return len(shape) == len(expected) and all(wanted in (n, -1) for n, wanted in pairs)


def _check_tensor(name: str, hook: str, answer: object, expect: Expect) -> None:
    if not isinstance(answer, Tensor):
        found = "None" if answer is None else type(answer).__name__
    elif not _fits(answer.shape, expect.shape) or (answer.dtype == torch.bool) != expect.boolean:
        found = f"{str(answer.dtype).removeprefix('torch.')} {list(answer.shape)}"
    elif expect.gradient and not answer.requires_grad:
        found = "a tensor with no gradient"
    else:
        return
    kind = "bool" if expect.boolean else "float"
    gradient = ", with a gradient" if expect.gradient else ""
    raise TTEError(
        f"{name}.{hook} must return a {kind} tensor of shape {list(expect.shape)}{gradient}, "
        f"but returned {found}"
    )
