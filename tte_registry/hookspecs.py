"""The hooks, in the order in which they run. A method implements the few that it needs.

A hook takes any subset of the arguments below, and may return None to abstain. B counts rows:
images, or pixels when the output is dense. A hook computes on all B rows and never indexes them;
the engine ignores its answer for the rows that are not selected.

To implement one hook twice in a class, mark each with `hookimpl(specname="tte_select")`.
Answers come in the order of definition, with `trylast=True` ones at the end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from torch import Tensor, nn

    from tte_registry.engine.model.structure import Layers
    from tte_registry.engine.passes.setup import Setup
    from tte_registry.engine.passes.step import Step
    from tte_registry.engine.tasks import Task
    from tte_registry.method import SGD, Adam, Method

PROJECT = "tte_registry"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class PluginHooks:
    """Implemented by the module that an entry point in the group `tte_registry` names."""

    @hookspec
    def tte_register_methods(self) -> Mapping[str, type[Method]] | None:
        """The plugin's methods, by name."""

    @hookspec
    def tte_register_tasks(self) -> Mapping[str, type[Task]] | None:
        """The plugin's tasks, by the names that `task=` takes."""


class MethodHooks:
    """Implemented by a `Method`. At most one method may implement a `firstresult` hook."""

    @hookspec
    def tte_parameters(self, layers: Layers) -> Sequence[str] | Mapping[str, float] | None:
        """Once: the names of the parameters to adapt; by default `layers.norm`.

        A mapping gives each its multiple of the learning rate. Several answers are intersected.
        """

    @hookspec
    def tte_optimizer(self, layers: Layers) -> SGD | Adam | None:
        """Once: the optimizer; by default `SGD()`. Of several answers, the first counts."""

    @hookspec(firstresult=True)
    def tte_statistics(self) -> float | None:
        """Once: the batch's share of BatchNorm's statistics, from 0 (stored) to 1 (the batch's).

        By default, or on None, the engine chooses; but a method that trains nothing and lacks this
        hook keeps the stored statistics. An explicit `norm_stats=` overrides the answer.
        """

    @hookspec
    def tte_setup(self, setup: Setup) -> None:
        """Once, as soon as K is known: register buffers and parameters, read source data.

        Their values after this hook are the ones that a reset restores. It runs under a
        fork of torch's global generator, seeded from the adapter's.
        """

    @hookspec(firstresult=True)
    def tte_step(self, step: Step, weights: Tensor) -> Tensor | None:
        """Own the whole step, and return the logits; this hook may not abstain.

        For methods that fit no other hook. They run eagerly, alone and without TTE, and `step`
        holds the finite rows only. `weights` is the live flat vector of adapted parameters.
        Of the hooks below, only `tte_entropy` and, in `Adapter.predict`, `tte_predict` apply.
        """

    @hookspec(firstresult=True)
    def tte_predict(self, step: Step) -> Tensor | None:
        """The logits to return, float [B, K]; by default `step.logits`. Runs without gradient.

        With TTE on, `step` is the ensemble's pass. `Adapter.predict` undoes changes to buffers.
        """

    @hookspec
    def tte_observe(self, step: Step) -> None:
        """After each answer, whether or not anything learns: change buffers in place.

        `step` is the pass that answered, and may have no valid row. `Adapter.predict` skips this.
        """

    @hookspec(firstresult=True)
    def tte_entropy(self, step: Step) -> Tensor | None:
        """Replace `step.entropy` for every other hook: float [B], with gradient."""

    @hookspec
    def tte_select(self, step: Step) -> Tensor | None:
        """The rows to learn from: bool [B]. Several answers are ANDed. Runs without gradient.

        Each answer narrows `step.selected` before the next runs, so an extra pass in a later one
        costs only the survivors of the earlier ones.
        """

    @hookspec
    def tte_weight(self, step: Step) -> Tensor | None:
        """Each row's weight: float [B], detached. Several answers are multiplied."""

    @hookspec
    def tte_loss(self, step: Step) -> Tensor | None:
        """Each row's loss: float [B], with gradient. Several answers are summed.

        The engine minimises the mean, over the selected rows, of weight × (loss + TTE's KL).
        """

    @hookspec
    def tte_batch_loss(self, step: Step) -> Tensor | None:
        """A scalar, with gradient, added to that mean. Several answers are summed.

        Build it from `step.mean` or `step.weights`.
        """

    @hookspec(firstresult=True)
    def tte_refine(self, step: Step) -> Step | None:
        """Another pass, from `step.forward(grad=True)`, whose gradient makes the update.

        Selection, weights and losses run again on it, starting from the rows selected so far.
        """

    @hookspec
    def tte_update(self, step: Step, weights: Tensor) -> None:
        """After the optimizer's step: change buffers, or the live flat `weights`, in place.

        `step` is the pass that made the update. If nothing was learnt, nothing here takes effect.
        """

    @hookspec
    def tte_reset(self, step: Step) -> Tensor | None:
        """Last in every step: a bool scalar, true to restore all that was learnt.

        Several answers are ORed.
        """

    @hookspec(firstresult=True)
    def tte_export(self, model: nn.Module) -> Tensor | None:
        """In `Adapter.export`: the flat weights that predict, if the method keeps its own.

        `model` is the copy that will be returned, whose buffers the hook may change.
        """
