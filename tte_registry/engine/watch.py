"""The watch: compares predictions with the source model's, to catch a collapse as it starts."""

import torch
from torch import Tensor

from tte_registry.engine.batch_norm import Statistics
from tte_registry.engine.passes import Request
from tte_registry.engine.state import State
from tte_registry.engine.step import Step

EVERY = 8
WEIGHT = 1 / 24
LIMIT = 0.5
SLOWDOWN = 0.25


class Watch:
    def __init__(self, state: State) -> None:
        self._state = state
        self.trust = state.add("watch.trust", torch.ones((), device=state.device), learnt=False)
        """Scales the learning rate."""

    def set_up(self, num_classes: int) -> None:
        self._excess = self._state.zeros("watch.excess", num_classes)

    def is_due(self, steps: int, batch_size: int) -> bool:
        """Small batches are watched on some steps only, to keep to one sample in `EVERY`."""
        return steps % max(1, EVERY // batch_size) == 0

    def alarm(self, predictor: Step) -> Tensor:
        """Whether one class is predicted far more often than the source predicts it."""
        context, request = predictor._context, predictor._request
        watched = slice(-context.place.first_row % EVERY, None, EVERY)
        rows = request.rows[watched]
        if not len(rows):  # Another rank has the watched samples.
            watched, rows = slice(1), torch.zeros_like(request.rows[:1])
        batch = request.batch.map(lambda tensor: tensor[watched])
        source = Step(context, Request(batch, context.network.source, rows, Statistics()))
        ours = predictor._output.detach()[watched].argmax(1).flatten()
        votes = source.valid.float()
        excess = torch.zeros_like(self._excess).index_add_(0, ours, votes)
        excess.index_add_(0, source.logits.argmax(1), -votes)
        count = source.count()
        weight = 1 - (1 - WEIGHT) ** (count / (len(votes) // len(rows)))
        self._excess.lerp_(context.ranks.sum(excess) / count.clamp_min(1), weight)
        alarm = self._excess.amax() > LIMIT
        self.trust.mul_(torch.where(alarm, SLOWDOWN, 1.0))
        return alarm
