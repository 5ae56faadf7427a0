"""Takes out of the logits that are returned what a shift has added to them whatever the input.

That is each class's mean logit, over the samples in which it is not on top. A class that is
really common has high logits only in its own samples, and so it stays common.

A shift also makes some classes' logits swing wider than others', so that they win too often. That
is evened out only in what the adapter learns from, as a head's bias cannot hold it.
"""

import torch
from torch import Tensor

from tte_registry.engine.passes.ranks import Ranks
from tte_registry.engine.state import State
from tte_registry.engine.tte.constants import LARGEST_LIFT, LOG_PROBABILITY_FLOOR, SPREAD_PRIOR
from tte_registry.engine.tte.means import RecentMean


class Recentring:
    def __init__(self, state: State, ranks: Ranks, num_classes: int) -> None:
        self._ranks = ranks
        self._mean = RecentMean(state, "recentring.sums", num_classes)
        self._variance = RecentMean(state, "recentring.squares", num_classes)
        self.bias = state.zeros("recentring.bias", num_classes)

    def observe(self, logits: Tensor, valid: Tensor) -> None:
        ranks, centred = self._ranks, _centred(logits)
        others = (centred < centred.amax(1, keepdim=True)) & valid.unsqueeze(1)
        samples, counts = ranks.sum(valid.sum(dtype=logits.dtype)), ranks.sum(others.sum(0))
        self._mean.add(ranks.sum(centred.where(others, 0.0).sum(0)), counts, samples)
        mean = self._mean.value
        squares = (centred - mean).where(others, 0.0).square()
        self._variance.add(ranks.sum(squares.sum(0)), counts, samples)
        self.bias.copy_(mean.clamp_min(-LARGEST_LIFT))

    def evened(self, logits: Tensor) -> Tensor:
        """Without the bias, and with each class's spread nearer to the usual one."""
        variance = self._variance.value + 1e-12
        usual = variance.mean()
        stretch = (usual / variance.lerp(usual, SPREAD_PRIOR)).sqrt() - 1
        return torch.addcmul(logits - self.bias, stretch, _centred(logits) - self._mean.value)


def _centred(logits: Tensor) -> Tensor:
    logits = logits.log_softmax(1).clamp_min(LOG_PROBABILITY_FLOOR)
    return logits - logits.mean(1, keepdim=True)
