"""An adapter's settings, once the method, the model and the user have each had their say."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

from torch import nn

from tte_kernels import Backend
from tte_registry.engine.batch_norm import NormStats
from tte_registry.engine.hooks import Hooks
from tte_registry.engine.structure import Layers
from tte_registry.ensemble import Ensemble
from tte_registry.errors import TTEError, require_between, require_choice
from tte_registry.method import SGD, Adam

Execution = Literal["auto", "masked", "compacted"]


@dataclass(frozen=True)
class Settings:
    ensemble: Ensemble | None
    optimizer: SGD | Adam
    seed: int
    backend: Backend
    norm_stats: NormStats
    episodic: bool
    execution: Execution

    def __post_init__(self) -> None:
        require_choice("backend", self.backend, get_args(Backend))
        require_choice("norm_stats", self.norm_stats, get_args(NormStats))
        require_choice("execution", self.execution, get_args(Execution))
        require_between("seed", self.seed, -(2**63), 2**63 - 1)


def choose_ensemble(asked: bool | Ensemble | None, hooks: Hooks, layers: Layers) -> Ensemble | None:
    if not isinstance(asked, bool | Ensemble | None):
        raise TTEError(f"ensemble= takes True, False or a tte.Ensemble, not {asked!r}")
    refusal = hooks.ensemble_refusal()
    if asked and refusal:
        raise TTEError(f"TTE cannot join {hooks.name}: {refusal}")
    if asked is False or refusal:
        return None
    ensemble = asked if isinstance(asked, Ensemble) else Ensemble()
    return ensemble.for_architecture(transformer=layers.transformer)


def choose_optimizer(hooks: Hooks, layers: Layers, *, ensemble: bool) -> SGD | Adam:
    optimizer = hooks.first("tte_optimizer", layers=layers) or SGD()
    if not isinstance(optimizer, SGD | Adam):
        raise TTEError(f"{hooks.name}.tte_optimizer must return a tte.SGD or a tte.Adam")
    # The TTE paper doubles the usual rate at batch 1 for every method.
    doubled = ensemble and optimizer.lr is None
    return replace(optimizer, double_at_batch_one=True) if doubled else optimizer


def method_parameters(hooks: Hooks, layers: Layers) -> set[str]:
    """The names of the parameters that the method adapts, when the user names none."""
    if not (hooks.has_loss or hooks.owns_step):
        for hook in ("tte_select", "tte_weight", "tte_refine", "tte_update", "tte_reset"):
            if hooks.has(hook):
                raise TTEError(
                    f"{hooks.name} implements {hook} but no tte_loss; add one, or combine it "
                    "with a method that has one, such as tent"
                )
        return set()
    answers = [set(answer) for answer in hooks.answers("tte_parameters", layers=layers)]
    names = set.intersection(*answers) if answers else set(layers.norm)
    if unknown := sorted(names - set(layers.all)):
        raise TTEError(f"{hooks.name}.tte_parameters names {unknown[0]!r}, which the model lacks")
    if not names and (hooks.has_loss or not answers):
        cause = "its parts share none" if layers.norm else "the model has no norm layer with any"
        raise TTEError(
            f"{hooks.name} has no parameters to adapt: {cause}; "
            'choose some with parameters=, such as parameters="*.bias"'
        )
    return names


def name_of_head(model: nn.Module, head: str | nn.Module | None) -> str | None:
    if head is None:
        return None
    for name, module in model.named_modules():
        if head is module or head == name:
            return name
    last = ", ".join(name for name, _ in list(model.named_modules())[-4:])
    raise TTEError(f"head={head!r} is not a layer of the model; its last are {last}")


def checked_classes(classes: Iterable[int] | None) -> list[int] | None:
    if classes is None:
        return None
    indices = [int(index) for index in classes]
    if not indices or min(indices) < 0 or len(set(indices)) < len(indices):
        raise TTEError("classes= takes one or more class indices, none negative or repeated")
    return indices


def checked_lr(lr: float | None) -> float | None:
    if lr is not None:
        require_between("lr", lr, 0, math.inf)
    return lr
