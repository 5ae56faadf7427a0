"""The watch: how far what was learnt may answer, and when it has collapsed. It has no labels.

The *doubt* is the source model's entropy. The *gain* estimates how much more often the adapter is
right: where the two models' labels differ, it is the probability of the adapter's label less that
of the source's, by the mean of both models. A class cannot rightly win much more than an even
share of the votes from the others, so its votes beyond that are taken to be wrong.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tte_registry.engine.passes.passes import Prediction
from tte_registry.engine.passes.ranks import Ranks
from tte_registry.engine.state import State
from tte_registry.engine.tte import constants as c
from tte_registry.engine.tte.means import RecentMean, count_votes, weighted_rows


class Reading(NamedTuple):
    doubt: float
    """From 0 to 1."""
    changed: float
    """The share of labels that the adapter changes."""
    gain: float


class Watch:
    def __init__(self, state: State, ranks: Ranks, *, gentle: bool, doubt: Tensor | None) -> None:
        """A method that is not `gentle` gets no credit, and no benefit of the doubt.

        A live `doubt`, such as how far BatchNorm is corrected, takes the entropy's place.
        """
        self._state, self._ranks, self._gentle, self._given_doubt = state, ranks, gentle, doubt
        one = torch.ones((), dtype=torch.float32, device=state.device)
        self._doubt = RecentMean(state, "watch.doubt", prior=c.WATCH_EVERY, learnt=False)
        self._gain = RecentMean(state, "watch.gain")
        self._changed = RecentMean(state, "watch.changed")
        self.freedom = state.add("watch.freedom", one, learnt=False)
        """From 1 to 0, as one class fills the source's answers: it may be real, or a bias."""
        self.pace = state.add("watch.pace", one, learnt=False)
        """Each roll-back halves it: the adapter then learns more slowly, and must prove more."""
        self.trust = state.zeros("watch.trust")
        """From 0 to 1."""

    def set_up(self, num_classes: int) -> None:
        self._votes = RecentMean(
            self._state, "watch.votes", num_classes, prior=c.WATCH_EVERY, learnt=False
        )
        self._won = RecentMean(self._state, "watch.won", num_classes)

    @property
    def doubt(self) -> Tensor:
        """From 0 to 1."""
        return c.DOUBT(self._doubt.value) if self._given_doubt is None else self._given_doubt

    @property
    def _goodwill(self) -> Tensor | float:
        """From 0 to 1: how far a gentle method gets its credit, and the benefit of the doubt."""
        return 1 - c.SKEW(self._votes.value.amax()) if self._gentle else 0.0

    @property
    def leeway(self) -> Tensor:
        """From 0 to 1: how far the classes may be evened out."""
        return self.trust * self.freedom

    @property
    def need(self) -> Tensor:
        """How much learning promises, from 0 to 1: there is doubt, or there are signs of a gain."""
        return self.doubt.maximum(self._gain.value / c.TRUST.end).clamp_(max=1)

    def read(self) -> Reading:
        return Reading(*map(float, (self.doubt, self._changed.value, self._gain.value)))

    def hear_source(self, source: Prediction, weight: Tensor | float) -> None:
        """Each of its samples stands for `weight` of the stream's."""
        logits, weights = weighted_rows(source)
        probs = logits.softmax(1)
        entropy = torch.special.entr(probs).sum(1) / math.log(logits.shape[1]) ** 1.5
        weights = weights * weight
        samples = self._ranks.sum(weights.sum())
        self._doubt.add(self._ranks.sum(weights @ entropy), samples, samples)
        votes = count_votes(logits, weights)
        self._votes.add(self._ranks.sum(votes), samples.expand_as(votes), samples)

    def compare(self, adapter: Prediction, source: Prediction, weight: Tensor | float) -> None:
        """Both models' logits for the same samples, each of which stands for `weight`."""
        logits, weights = weighted_rows(Prediction(adapter.logits, adapter.valid & source.valid))
        our_probs, their_probs = logits.softmax(1), weighted_rows(source)[0].softmax(1)
        ours, theirs, weights = our_probs.argmax(1), their_probs.argmax(1), weights * weight
        samples, num_classes = self._ranks.sum(weights.sum()), logits.shape[1]

        won = weights.new_zeros(num_classes).index_add_(0, ours, weights)
        won = self._ranks.sum(won.index_add_(0, theirs, weights, alpha=-1))
        self._won.add(won, samples.expand(num_classes), samples)
        plausible = 1 / num_classes + c.SPARE_VOTES * c.WATCH_EVERY / c.MEMORY
        credible = plausible / self._won.value[ours].clamp_min(plausible)

        belief = our_probs.lerp(their_probs, 0.5).gather(1, torch.stack([ours, theirs], 1))
        gains = credible * (belief[:, 0] + c.CREDIT_PER_CHANGE * self._goodwill) - belief[:, 1]
        changed = weights * (ours != theirs)
        self._gain.add(self._ranks.sum(changed @ gains), samples, samples)
        self._changed.add(self._ranks.sum(changed.sum()), samples, samples)

    def decide(self) -> Tensor:
        """Set the trust, and say whether the adapter has collapsed.

        A source that is sure of itself, or favours one class, is left only for a gain. One that
        is in doubt needs no proof.
        """
        self.freedom.copy_(1 - c.DOMINANCE(self._votes.value.amax()))
        gain, benefit = self._gain.value, self.doubt * self._goodwill
        credited = gain.minimum(gain * self.pace).add_(benefit, alpha=c.TRUST.end)
        self.trust.copy_(c.TRUST(credited))
        return gain < c.ALARM
