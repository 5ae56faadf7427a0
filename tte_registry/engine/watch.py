"""The watch: the source model answers, until the adapter shows that it does better.

There are no labels, so the evidence is how the two models' predictions differ. While the source
answers, its predictions come free; otherwise one sample in `EVERY` is passed through it too.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tte_registry.engine.batch_norm import Statistics
from tte_registry.engine.passes import Request
from tte_registry.engine.state import State
from tte_registry.engine.stats import Meters
from tte_registry.engine.step import Step, as_rows
from tte_registry.ensemble import MANY_CLASSES

EVERY = 8

# The gain: how much more often the adapter is right, going by both models' probabilities.
GAIN_SAMPLES = 256
CREDIT_PER_CHANGE = 0.05  # The probabilities understate what a changed label is worth.
LEAST_GAIN = 0.01
FULL_GAIN = 0.04  # Any more would keep trust alive long after the stream has changed.

# The crowding: each class's votes beyond an even share and a multiple of the source's votes.
CROWDING_SAMPLES = 512
TOLERATED_MULTIPLE = 2.0
CROWDING_DOUBT = 6.0  # In samples that were compared.
CROWDING_ALARM = 25.0  # In samples of the stream, each weighted by the source's confidence.

GRACE_SAMPLES = 128
SLOWDOWN = 0.5
DOUBLING_SAMPLES = 3200


class Terms(NamedTuple):
    trial_samples: int
    bonus: float
    """Further credit for a changed label that the two models' mean prefers."""


# Among few classes, crowding shows sooner and a changed label is likelier to be right.
FOR_MANY_CLASSES = Terms(trial_samples=320, bonus=0.0)
FOR_FEW_CLASSES = Terms(trial_samples=160, bonus=0.15)


class Watch:
    def __init__(self, state: State, meters: Meters, *, can_fall_back: bool) -> None:
        self._state, self._meters = state, meters
        self.can_fall_back = can_fall_back
        """False for a single pass, which has no pass to spare for the source."""
        self.pace = state.add("watch.pace", torch.ones((), device=state.device), learnt=False)
        """Scales the learning rate."""
        self._trial = state.zeros("watch.trial")
        self._gain = state.zeros("watch.gain")
        self.trusted = state.zeros("watch.trusted", dtype=torch.bool)

    def set_up(self, num_classes: int) -> None:
        self._terms = FOR_FEW_CLASSES if num_classes < MANY_CLASSES else FOR_MANY_CLASSES
        self._crowding = self._state.zeros("watch.crowding", 2, num_classes)

    @property
    def share(self) -> Tensor:
        """How far the weights that answer lie from the source's toward the ensemble's: 0 to 1.

        Part of the way keeps most of a gain and almost none of a loss, so it grows with the
        evidence. At first it is 1, as the ensemble has hardly moved.
        """
        exempt = (self._meters["samples"] < GRACE_SAMPLES) | (not self.can_fall_back)
        return torch.where(exempt, 1.0, self.trusted * self._gain / FULL_GAIN)

    def is_due(self, steps: int, batch_size: int) -> bool:
        """Small batches meet the source on some steps only, to keep to one sample in `EVERY`."""
        return steps % _period(batch_size) == 0

    def teacher(self, adapter: Step, predictor: Step) -> Step:
        """As far as the source answers, the adapter teaches itself, so as not to be held back."""
        teacher = Step(predictor._context, predictor._request)
        teacher._pass, teacher.valid = predictor._pass, predictor.valid
        logits = adapter._output.lerp(predictor._output, self.share)
        teacher._output = logits.nan_to_num_(nan=-math.inf, neginf=-math.inf)  # A masked class.
        return teacher

    def judge(self, adapter: Step, predictor: Step, *, due: bool) -> Tensor:
        """Weigh one batch, and say whether to roll back. `adapter` is a pass without dropout."""
        context, serving = adapter._context, self.share > 0
        batch_size = context.place.batch_size
        self._gain *= math.exp(-batch_size / GAIN_SAMPLES)
        self._crowding *= math.exp(-batch_size / CROWDING_SAMPLES)
        if context.may_hold(~serving):
            self._weigh(adapter, slice(None), predictor, ~serving)
            self._meters["source_samples"].add_(~serving * batch_size)
        if due and context.may_hold(serving):
            stands_for = batch_size * _period(batch_size) / math.ceil(batch_size / EVERY)
            self._weigh(adapter, *_ask_source(adapter), serving * stands_for)
        self._gain.clamp_(-FULL_GAIN, FULL_GAIN)
        counted, weighted = self._crowding.clamp_(min=0).amax(1)

        # A slower adapter takes longer to show its faults, so its trial lasts longer.
        self._trial.add_(self.pace, alpha=batch_size).clamp_(max=self._terms.trial_samples)
        passed = (self._trial >= self._terms.trial_samples) & (counted < CROWDING_DOUBT)
        self.trusted.copy_((self.trusted | passed) & (self._gain > LEAST_GAIN))

        alarm = weighted > CROWDING_ALARM
        recovery = 2 ** min(batch_size / DOUBLING_SAMPLES, 1)
        self.pace.mul_(torch.where(alarm, SLOWDOWN, recovery)).clamp_(max=1)
        return alarm

    def _weigh(self, adapter: Step, samples: slice, source: Step, weight: Tensor) -> None:
        """Add the evidence of the adapter's `samples`, each of which counts `weight` times."""
        ranks, pixels = adapter._context.ranks, len(source.valid) // len(source.inputs)
        valid = adapter._as_output(adapter.valid)[samples].flatten() & source.valid
        # A batch longer than the memory must not count for more than the memory holds.
        portion = min(1, GAIN_SAMPLES / adapter._context.place.batch_size) / pixels
        weights = valid * (weight * portion)
        our_probs = as_rows(adapter._output[samples]).softmax(1)
        ours = our_probs.argmax(1)
        confidence, theirs = source.probs.max(1)

        belief = (our_probs + source.probs) / 2
        gains = (belief.gather(1, ours[:, None]) - belief.gather(1, theirs[:, None])).flatten()
        gains += CREDIT_PER_CHANGE * (ours != theirs) + self._terms.bonus * (gains > 0)
        self._gain += ranks.sum((weights * gains).sum()) / GAIN_SAMPLES

        votes = torch.stack([valid * (weight > 0) * portion, weights * confidence])
        even_share = votes.sum(1, keepdim=True) / source.num_classes
        excess = (-even_share).repeat(1, source.num_classes).index_add_(1, ours, votes)
        self._crowding += ranks.sum(excess.index_add_(1, theirs, -TOLERATED_MULTIPLE * votes))


def _period(batch_size: int) -> int:
    return max(1, EVERY // batch_size)


def _ask_source(step: Step) -> tuple[slice, Step]:
    """This rank's watched samples, and the source model's pass over them."""
    context, request = step._context, step._request
    watched = slice(-context.place.first_row % EVERY, None, EVERY)
    rows = request.rows[watched]
    if not len(rows):  # Another rank has them.
        watched, rows = slice(1), torch.zeros_like(request.rows[:1])
    batch = request.batch.map(lambda tensor: tensor[watched])
    return watched, Step(context, Request(batch, context.network.source, rows, Statistics()))
