"""The method's update: its gradient, the optimizer's step, its buffers, and its recovery."""

from typing import NamedTuple

import torch
from torch import Tensor

from tte_registry.engine.hooks import Expect, Hooks
from tte_registry.engine.meters import Meters
from tte_registry.engine.model.batch import is_finite
from tte_registry.engine.objective import Objective
from tte_registry.engine.optimizer import FlatAdam, FlatSGD, Merge
from tte_registry.engine.passes.passes import Pass, flat_gradient
from tte_registry.engine.passes.step import Step
from tte_registry.engine.state import State, only_if


class Update(NamedTuple):
    step: Step
    """The pass that the loss was taken on."""
    gradient: Tensor
    gate: Tensor | None
    """In a masked step, whether there is anything to learn. Nothing may change unless it holds."""


class Learner:
    def __init__(
        self,
        hooks: Hooks,
        state: State,
        meters: Meters,
        weights: Tensor,
        optimizer: FlatSGD | FlatAdam,
        lr: Tensor,
    ) -> None:
        self._hooks, self._state, self._meters = hooks, state, meters
        self._weights, self._optimizer, self._lr = weights, optimizer, lr

    def differentiate(self, objective: Objective, student: Pass, final: Step) -> Update | None:
        """None if the host can see that nothing is selected, or that the gradient is not finite."""
        context, meters = student.context, self._meters
        selected, valid = final.count(), final.count(student.valid_rows.flatten())
        torch.div(selected, valid.clamp_min(1), out=meters["selected_share"])
        learns = selected > 0
        if context.may_hold(learns):
            loss = objective(final)
            gradient = flat_gradient(context, loss)
            wanted, learns = learns, learns & is_finite(gradient.sum())
            meters["overflows"].add_(wanted ^ learns)
        meters["skips"].add_(~learns)
        if not context.may_hold(learns):
            return None
        meters["selected_samples"].addcmul_(learns, selected)
        torch.where(learns, loss.detach().float(), meters["loss"], out=meters["loss"])
        return Update(final, gradient, learns if context.plan.masked else None)

    def apply(self, update: Update, *, pace: Tensor | None, then: Merge) -> None:
        """`pace` scales the learning rate."""
        hooks, state = self._hooks, self._state
        lr = self._lr if pace is None else self._lr * pace
        self._optimizer.step(update.gradient, lr, update.gate, then)
        if hooks.has("tte_update"):
            state.settle_buffers()
            changing = [b for method in hooks.owners("tte_update") for b in method.buffers()]
            if hooks.own or hooks.takes("tte_update", "weights"):
                changing.append(self._weights)
            with only_if(update.gate, changing):
                weights = hooks.own.of_model(self._weights)
                hooks.call("tte_update", step=update.step, weights=weights)
                state.settle_buffers()

    def descend(self, loss: Tensor, gradient: Tensor) -> None:
        """For a method that owns its step."""
        if is_finite(gradient.sum()):
            self._meters["loss"].copy_(loss)
            self._optimizer.step(gradient, self._lr, None, Merge())
        else:
            self._meters["overflows"].add_(1)
            self._meters["skips"].add_(1)

    def recover(self, final: Step, alarm: Tensor | None) -> None:
        """Forget all that was learnt, if the method asks for that or the safeguards do."""
        self._state.settle_buffers()
        resets = list(self._hooks.answers("tte_reset", Expect((), boolean=True), step=final))
        asked = torch.stack(resets).any() if resets else None
        for counter, flag in (("resets", asked), ("rollbacks", alarm)):
            if flag is not None and final.origin.context.may_hold(flag):
                self._state.recover(flag)
                self._meters[counter].add_(flag)
