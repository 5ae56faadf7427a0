"""What one step minimises: the method's selection, weights and losses, with TTE's KL inside."""

import torch
from torch import Tensor

from tte_registry.engine.ensembling import Ensembling
from tte_registry.engine.hooks import Expect, Hooks
from tte_registry.engine.step import Step
from tte_registry.errors import TTEError


class Objective:
    def __init__(self, hooks: Hooks, ensembling: Ensembling | None, teacher: Step) -> None:
        self._hooks, self._ensembling, self.teacher = hooks, ensembling, teacher
        self._divergences: dict[Step, Tensor] = {}

    def select(self, step: Step) -> Step:
        """Run selection, and again on a refined pass if there is one. Returns the last pass."""
        step._narrow(self.teacher.valid)
        self._filter(step)
        if not (self._hooks.has("tte_refine") and self._any_left(step)):
            return step
        refined = self._hooks.first("tte_refine", step=step)
        if refined is None:
            return step
        if not (isinstance(refined, Step) and refined._request.grad):
            raise TTEError(f"{self._hooks.name}.tte_refine must return step.forward(grad=True)")
        self._filter(refined)
        return refined

    def __call__(self, step: Step) -> Tensor:
        shape = step.valid.shape
        with torch.no_grad():
            weights = list(self._hooks.answers("tte_weight", Expect(shape), step=step))
        with torch.enable_grad():
            losses = list(self._hooks.answers("tte_loss", Expect(shape, gradient=True), step=step))
            if self._ensembling and self._ensembling.settings.divergence != "none":
                losses.append(self.divergence(step))
            terms = list(
                self._hooks.answers("tte_batch_loss", Expect((), gradient=True), step=step)
            )
            if losses:
                per_row = sum(losses[1:], losses[0])
                for weight in weights:
                    per_row = per_row * weight.detach()
                terms.append(step.mean(per_row))
            if not terms:
                raise TTEError(f"{self._hooks.name}: tte_loss returned None, so there is no loss")
            if self._hooks.has("tte_entropy") and "entropy" not in vars(step):
                raise TTEError(
                    f"{self._hooks.name} replaces the entropy through tte_entropy, "
                    "but none of its selections, weights or losses reads step.entropy"
                )
            return sum(terms[1:], terms[0])

    def divergence(self, step: Step) -> Tensor:
        assert self._ensembling is not None
        if step not in self._divergences:
            self._divergences[step] = self._ensembling.divergence(step, self.teacher)
        return self._divergences[step]

    def _filter(self, step: Step) -> None:
        for rows in self._hooks.answers(
            "tte_select", Expect(step.valid.shape, boolean=True), step=step
        ):
            step._narrow(rows)
            if not self._any_left(step):
                return

    def _any_left(self, step: Step) -> bool:
        return step._context.masked or bool(step.count())
