"""A mean over recent samples, which is how the safeguards remember anything."""

import torch
from torch import Tensor

from tte_registry.engine.passes.passes import Prediction, as_rows
from tte_registry.engine.state import State
from tte_registry.engine.tte.constants import MEMORY, PRIOR


class RecentMean:
    def __init__(
        self, state: State, name: str, *shape: int, prior: float = PRIOR, learnt: bool = True
    ) -> None:
        """It starts as if from `prior` samples of 0."""
        self._prior = prior
        self._sums = state.zeros(name, 2, *shape, learnt=learnt)

    def add(self, total: Tensor, count: Tensor, samples: Tensor) -> None:
        """Take in a `total` over `count` samples, which stand for `samples` of the stream."""
        kept = torch.exp(samples / -MEMORY)
        # A batch longer than the memory must not count for more than the memory holds.
        portion = (1 - kept) * MEMORY / samples.clamp_min(1e-6)
        self._sums.mul_(kept).addcmul_(torch.stack([total, count]), portion)

    @property
    def value(self) -> Tensor:
        return self._sums[0] / (self._sums[1] + self._prior)


def count_votes(logits: Tensor, weights: Tensor) -> Tensor:
    """[K], from `weighted_rows`."""
    return weights.new_zeros(logits.shape[1]).index_add_(0, logits.argmax(1), weights)


def weighted_rows(prediction: Prediction) -> tuple[Tensor, Tensor]:
    """The logits as [rows, K], and each row's weight. A sample's valid rows share a weight of 1."""
    logits, valid = prediction
    if logits.ndim == 2:
        return logits, valid.float()
    valid = valid.flatten(1)
    counts = valid.sum(1, keepdim=True, dtype=torch.float32)
    return as_rows(logits), (valid / counts.clamp_min(1)).flatten()
