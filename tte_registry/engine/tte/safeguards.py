"""Our safeguards around TTE, as one object that takes tensors, and its twin that does nothing."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tte_kernels import ruled_out
from tte_registry.engine.passes.passes import Prediction
from tte_registry.engine.passes.ranks import Ranks
from tte_registry.engine.rates import Rates
from tte_registry.engine.state import State
from tte_registry.engine.tte import constants as c
from tte_registry.engine.tte.recentring import Recentring
from tte_registry.engine.tte.watch import Reading, Watch
from tte_registry.ensemble import Ensemble


class Unguarded:
    """TTE as published, or a method alone."""

    share: Tensor | None = None
    """How far the weights that answer lie from the source's toward the ensemble's. None is 1."""
    need: Tensor | None = None
    """For a budget: how much learning promises, from 0 to 1. None is 1."""
    watches = False

    def set_up(self, num_classes: int, *, can_shift_logits: bool) -> None:
        pass

    def is_due(self, steps: int, batch_size: int) -> bool:
        """For the host: whether this step needs the source model's opinion of some samples."""
        return self.watches and steps % _period(batch_size) == 0

    def pace(self) -> Tensor | None:
        """Scales the learning rate."""
        return None

    def read(self) -> Reading | None:
        """For the host: what the watch sees."""
        return None

    def answering(self, ensemble: Tensor) -> Tensor:
        """The weights that answer."""
        return ensemble

    def bias(self) -> Tensor | None:
        """What to subtract from the logits that are returned: [K]."""
        return None

    def target(self, adapter: Prediction, answer: Prediction) -> Prediction:
        """What the adapter is distilled toward."""
        return answer

    def own_target(self, adapter: Prediction) -> Prediction:
        """The same for gathered samples, which have had their answers."""
        return adapter

    def recentre(self, answer: Prediction, gate: Tensor | None = None) -> None:
        """With each update, from the answers to its batch."""

    def observe(self, answer: Prediction) -> None:
        """Under a budget, after each answer: nothing else happens in that step."""

    def judge(self, adapter: Prediction, source: Prediction) -> Tensor | None:
        """Whether to roll back, from both models' logits for the same samples, without dropout."""
        return None

    def roll_back(self, alarm: Tensor, weights: Sequence[Tensor]) -> None:
        """Where `alarm` holds, put the last good state into the adapter's and the ensemble's."""


class Safeguards(Unguarded):
    def __init__(
        self,
        settings: Ensemble,
        state: State,
        rates: Rates,
        ranks: Ranks,
        source: Tensor,
        learnt: Tensor,
        *,
        gentle: bool,
        doubt: Tensor | None,
    ) -> None:
        """`learnt` is the live vector that would answer without the safeguards."""
        self._settings, self._state, self._ranks = settings, state, ranks
        self._source, self._learnt = source, learnt
        self._recentring: Recentring | None = None
        self._watch = Watch(state, ranks, gentle=gentle, doubt=doubt) if settings.watch else None
        self.watches = settings.watch
        if self._watch is None:
            return
        self._good = state.add("watch.good", source, learnt=False)
        if not settings.single_pass:  # A single pass has none to spare for the source.
            self.share = self._watch.trust
        self._lag = rates.follow(lambda size: -math.expm1(-size * _period(size) / c.GOOD_SAMPLES))

    def set_up(self, num_classes: int, *, can_shift_logits: bool) -> None:
        if self._watch:
            self._watch.set_up(num_classes)
        if self._settings.recentre and can_shift_logits:
            self._recentring = Recentring(self._state, self._ranks, num_classes)

    @property
    def need(self) -> Tensor | None:  # type: ignore[override]
        return self._watch.need if self._watch else None

    def pace(self) -> Tensor | None:
        return self._watch.pace * self._watch.freedom if self._watch else None

    def read(self) -> Reading | None:
        return self._watch.read() if self._watch else None

    def answering(self, ensemble: Tensor) -> Tensor:
        """Part of the way keeps most of a gain and almost none of a loss."""
        return ensemble if self.share is None else self._source.lerp(ensemble, self.share)

    def bias(self) -> Tensor | None:
        if self._recentring is None:
            return None
        bias, watch = self._recentring.bias, self._watch
        return bias * watch.leeway if watch else bias

    def target(self, adapter: Prediction, answer: Prediction) -> Prediction:
        """As far as the source answers, the adapter teaches itself, so as not to be held back."""
        if self.share is None:
            return answer
        logits = torch.lerp(adapter.logits, answer.logits, self.share)
        return Prediction(answer.logits.where(ruled_out(answer.logits), logits), answer.valid)

    def own_target(self, adapter: Prediction) -> Prediction:
        if self._recentring is None:
            return adapter
        logits, evened = adapter.logits, self._recentring.evened(adapter.logits)
        if self._watch:
            evened = logits.lerp(evened, self._watch.leeway)
        return Prediction(logits.where(ruled_out(logits), evened), adapter.valid)

    def recentre(self, answer: Prediction, gate: Tensor | None = None) -> None:
        if self._recentring:
            self._recentring.observe(
                answer.logits, answer.valid if gate is None else answer.valid & gate
            )

    def observe(self, answer: Prediction) -> None:
        self.recentre(answer)
        if self._watch:
            # As far as the source answers, its opinion comes free.
            self._watch.hear_source(answer, 1 - self._watch.trust)
            self._watch.decide()

    def judge(self, adapter: Prediction, source: Prediction) -> Tensor | None:
        if self._watch is None:
            return None
        self._watch.hear_source(source, c.WATCH_EVERY)
        self._watch.compare(adapter, source, c.WATCH_EVERY)
        alarm = self._watch.decide()
        self._good.lerp_(self._learnt, self._lag * self._watch.trust)
        self._watch.pace.mul_(torch.where(alarm, 0.5, 1 + self._lag)).clamp_(c.SLOWEST_PACE, 1)
        return alarm

    def roll_back(self, alarm: Tensor, weights: Sequence[Tensor]) -> None:
        for vector in weights:
            torch.where(alarm, self._good, vector, out=vector)
        # Should that state prove bad too, the next is nearer to the source.
        self._good.lerp_(self._source, alarm.to(self._good.dtype) / 2)


def _period(batch_size: int) -> int:
    """Small batches meet the source on some steps only."""
    return max(1, c.WATCH_EVERY // batch_size)
