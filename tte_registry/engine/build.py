"""From what the user asked for to an engine: each choice checked, and each default filled in."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import prod
from typing import Any, Literal, Protocol, runtime_checkable

from pydantic import NonNegativeFloat
from torch import nn

from tte_kernels import resolve_backend
from tte_registry.engine.core import Engine
from tte_registry.engine.hooks import Hooks
from tte_registry.engine.model import frozen_batch_norm
from tte_registry.engine.model.batch_norm import batch_norm_layers
from tte_registry.engine.model.escapes import RefuseOriginals
from tte_registry.engine.model.interface import Interface
from tte_registry.engine.model.network import Network
from tte_registry.engine.model.precision import Precision
from tte_registry.engine.model.quirks import refuse_unusable
from tte_registry.engine.model.sharing import share_weights
from tte_registry.engine.model.structure import Choice, Layers, choose_parameters, find_layers
from tte_registry.engine.passes.ranks import Ranks
from tte_registry.engine.settings import Settings
from tte_registry.engine.state import refuse_if_claimed
from tte_registry.engine.tasks import Task, stated_task
from tte_registry.ensemble import Ensemble
from tte_registry.errors import TTEError
from tte_registry.hookspecs import PROJECT
from tte_registry.method import SGD, Adam
from tte_registry.validation import validated

logger = logging.getLogger(PROJECT)


@runtime_checkable
class Catalogue(Protocol):
    """What the installed plugins offer."""

    tasks: dict[str, type[Task]]

    def methods_without_logits(self) -> list[str]: ...


@validated
def build_engine(
    model: nn.Module,
    hooks: Hooks,
    ranks: Ranks,
    catalogue: Catalogue,
    *,
    task: str | type[Task] | None,
    ensemble: bool | Literal["paper"] | Ensemble | None,
    budget: float | Literal["auto"] | None,
    precision: Precision | None,
    parameters: Choice | Iterable[Choice] | None,
    head: str | nn.Module | None,
    classes: Iterable[int] | None,
    compile: bool,
    **given: Any,
) -> Engine:
    """The keywords are `adapt`'s. Those in `given` become `Settings` as they are."""
    refuse_unusable(model)
    for named in hooks.methods:
        refuse_if_claimed(named.name, named.method)

    twins: dict[int, Any] = {}
    plain = share_weights(model, twins=twins)
    stated = stated_task(plain, task, catalogue.tasks)
    if given["norm_stats"] == "batch":
        frozen_batch_norm.thaw(plain)
    provide_statistics(hooks, plain, measures=bool(stated and stated.measures))
    lacks_norms = parameters is None and not find_layers(plain).norm
    stays_frozen = given["norm_stats"] == "auto" and not batch_norm_layers(plain)
    if lacks_norms and frozen_batch_norm.make_learnable(plain) and stays_frozen:
        given["norm_stats"] = "source"
    layers = find_layers(plain, stated.trunk if stated else None)
    has_logits = stated is None or stated.has_logits
    if not has_logits:
        refuse_need_of_logits(hooks, catalogue)
    if parameters is None:
        names = method_parameters(hooks, layers)
    else:
        choices = [parameters] if isinstance(parameters, Choice) else parameters
        picked = choose_parameters(plain, [twins.get(id(choice), choice) for choice in choices])
        names = dict.fromkeys(picked, 1.0)
    asked = Ensemble.paper() if ensemble == "paper" else ensemble
    chosen = choose_ensemble(asked, hooks, layers, has_logits=has_logits)
    published = asked is False or (isinstance(asked, Ensemble) and not asked.remember)
    settings = Settings(
        chosen,
        choose_optimizer(hooks, layers, ensemble=bool(chosen)),
        budget=choose_budget(budget, hooks, episodic=given["episodic"]),
        guarded=not (published or given["episodic"] or given["norm_stats"] == "batch"),
        **given,
    )
    interface = Interface(
        plain,
        stated,
        needs_logits=bool(chosen) or any(named.method.needs_logits for named in hooks.methods),
        classes=None if classes is None else checked_classes(list(classes)),
        head=name_of_head(plain, twins.get(id(head), head)),
        trying=RefuseOriginals(model, twins, [plain.get_parameter(name) for name in names]),
    )
    network = Network(
        plain,
        interface,
        names,
        layers.norm,
        backend=settings.backend,
        precision=precision,
        compile=compile,
    )
    hooks.own.follow([(plain.get_parameter(n).numel(), names[n]) for n in network.flat.names])
    try:
        resolve_backend(settings.backend, network.device)
    except (ValueError, RuntimeError) as error:
        raise TTEError(str(error)) from error
    return Engine(network, hooks, layers, ranks, settings)


def provide_statistics(hooks: Hooks, model: nn.Module, *, measures: bool) -> None:
    """Without any, a method that changes nothing else would be the source under another name."""
    name = hooks.only_implementing("tte_statistics")
    if not name or hooks.first("tte_statistics") == 0 or batch_norm_layers(model):
        return
    frozen_batch_norm.thaw(model, first_only=measures)
    if not batch_norm_layers(model):
        raise TTEError(
            f"{name} only changes BatchNorm's statistics, and the model has no BatchNorm layer; "
            "choose a method that learns, such as tent"
        )
    logger.warning(
        "%s thaws %sthe model's frozen BatchNorm, which can harm a model that was trained with "
        "it frozen on images of another kind",
        name,
        "the first layer of " if measures else "",
    )


def refuse_need_of_logits(hooks: Hooks, catalogue: Catalogue) -> None:
    for name, method, _ in hooks.methods:
        if method.needs_logits:
            raise TTEError(
                f"{name} needs logits, and this model's task has none; "
                f"choose from {', '.join(catalogue.methods_without_logits())}"
            )


def choose_ensemble(
    asked: bool | Ensemble | None, hooks: Hooks, layers: Layers, *, has_logits: bool
) -> Ensemble | None:
    if not isinstance(asked, bool | Ensemble | None):
        raise TTEError(f"ensemble= takes True, False or a tte.Ensemble, not {asked!r}")
    refusal = hooks.ensemble_refusal() if has_logits else "the task has no logits to distil"
    if asked and refusal:
        raise TTEError(f"TTE cannot join {hooks.name}: {refusal}")
    if asked is False or refusal:
        return None
    ensemble = asked if isinstance(asked, Ensemble) else Ensemble()
    if ensemble.dropout is None:
        ensemble = replace(ensemble, dropout=hooks.methods[0].method.ensemble_dropout)
    return ensemble.for_architecture(transformer=layers.transformer)


def choose_budget(asked: float | str | None, hooks: Hooks, *, episodic: bool) -> float | None:
    if isinstance(asked, str):
        budgets = (named.method.default_budget for named in hooks.methods)
        return None if episodic or hooks.owns_step else min(filter(None, budgets), default=None)
    if asked is not None and hooks.owns_step:
        raise TTEError(f"{hooks.name} cannot be held to a budget: it owns its whole step")
    if not hooks.has_loss:  # A budget rations the learning, and there is none.
        return None
    if asked is not None and episodic:
        raise TTEError(
            "episodic=True learns from each batch that it answers, so it takes no budget"
        )
    return asked


def choose_optimizer(hooks: Hooks, layers: Layers, *, ensemble: bool) -> SGD | Adam:
    optimizer = hooks.first("tte_optimizer", layers=layers) or SGD()
    if not isinstance(optimizer, SGD | Adam):
        raise TTEError(f"{hooks.name}.tte_optimizer must return a tte.SGD or a tte.Adam")
    # The TTE paper doubles the usual rate at batch 1 for every method.
    doubled = ensemble and optimizer.lr is None
    return replace(optimizer, double_at_batch_one=True) if doubled else optimizer


def method_parameters(hooks: Hooks, layers: Layers) -> dict[str, float]:
    """Those that the method adapts when the user names none, each with its multiple of the rate."""
    if not (hooks.has_loss or hooks.owns_step):
        for hook in ("tte_select", "tte_weight", "tte_refine", "tte_update", "tte_reset"):
            if hooks.has(hook):
                raise TTEError(
                    f"{hooks.name} implements {hook} but no tte_loss; add one, or combine it "
                    "with a method that has one, such as tent; without a loss, change buffers in "
                    "tte_observe"
                )
        return {}
    answers = [
        answer if isinstance(answer, Mapping) else dict.fromkeys(answer, 1.0)
        for answer in hooks.answers("tte_parameters", layers=layers)
    ]
    names = set.intersection(*map(set, answers)) if answers else set(layers.norm)
    if unknown := sorted(names - set(layers.all)):
        raise TTEError(f"{hooks.name}.tte_parameters names {unknown[0]!r}, which the model lacks")
    # A method that asks for none may have parameters of its own.
    if not names and not (layers.norm and {} in answers) and (hooks.has_loss or not answers):
        cause = "its parts share none" if layers.norm else "the model has no norm layer with any"
        raise TTEError(
            f"{hooks.name} has no parameters to adapt: {cause}; "
            'choose some with parameters=, such as parameters="*.bias"'
        )
    return {name: prod(answer[name] for answer in answers) for name in names}


def name_of_head(model: nn.Module, head: str | nn.Module | None) -> str | None:
    if head is None:
        return None
    for name, module in model.named_modules():
        if head is module or head == name:
            return name
    last = ", ".join(name for name, _ in list(model.named_modules())[-4:])
    raise TTEError(f"head={head!r} is not a layer of the model; its last are {last}")


@validated
def checked_classes(classes: list[int]) -> list[int]:
    if not classes or min(classes) < 0 or len(set(classes)) < len(classes):
        raise TTEError("classes= takes one or more class indices, none negative or repeated")
    return classes


@validated
def checked_lr(lr: NonNegativeFloat | None) -> float | None:
    return lr
