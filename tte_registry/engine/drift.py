"""How far the inputs of BatchNorm's layers have moved from the stored statistics.

Moments are [2, channels]: the means and the variances of all layers, one after another.
"""

import torch
from torch import Tensor

from tte_registry.engine.model.network import Network
from tte_registry.engine.passes.passes import Prediction
from tte_registry.engine.state import State
from tte_registry.engine.tte import constants as c
from tte_registry.engine.tte.means import count_votes, weighted_rows

EPS = 1e-5


class Mixture:
    def __init__(self, weight: Tensor) -> None:
        """New samples have `weight` in it."""
        self.weight, self._spread = weight, weight * (1 - weight)

    def pool(self, old: Tensor, new: Tensor) -> Tensor:
        """Make the `old` moments the mixture's."""
        apart = (old[0] - new[0]).square_()
        old.lerp_(new, self.weight)[1].addcmul_(apart, self._spread)
        return old


class Drift:
    spatial = True
    """Whether the first layer sees many positions of a sample. If not, moments vary widely."""

    def __init__(self, network: Network, state: State, stored: Tensor, widths: list[int]) -> None:
        self._network, self._stored = network, stored
        self._widths = torch.tensor(widths, device=state.device)
        self._last_channels = self._widths.cumsum(0) - 1
        self.moments = state.add("statistics.raw", stored, learnt=False)
        """Those that are remembered, of the uncorrected network."""
        self.count = state.zeros("statistics.count", learnt=False)
        """Of how many samples."""
        self._spread = state.zeros("statistics.spread", learnt=False)
        """How far one sample's moments lie from them."""
        self.tensors = [self.moments, self.count, self._spread]

    @property
    def batch_size(self) -> int:
        """Of a measurement."""
        return self._network.signature.gathered(c.MEASURED)

    @property
    def variety(self) -> Tensor:
        """From 0 for the frames of one camera to 1 for unrelated photos."""
        return c.VARIETY(self._spread)

    @property
    def enough(self) -> Tensor:
        """How many samples tell a shift from chance. Large ones are measured in smaller batches."""
        return self.batch_size + (c.MEASURED - self.batch_size) * self.variety

    def worth(self, samples: Tensor) -> Tensor:
        """From 0 to 1. Too few samples look far by chance, and count for less."""
        return (samples / self.enough).clamp_(max=1)

    @property
    def distance(self) -> Tensor:
        return self.worth(self.count) * self._between(self.moments, self._stored)

    def take_in(
        self, moments: Tensor, count: Tensor, answers: Prediction, shift: Tensor
    ) -> Mixture:
        """A measurement, beside the known `shift`. The old ones are forgotten for four reasons."""
        novelty, distance = (self._between(moments, old) for old in (self.moments, self._stored))
        worth = self.worth(count)
        beyond_classes = worth * (distance - c.ONE_CLASS * _sameness(answers))
        slight, remembered = c.UNEXPLAINED(beyond_classes) * self.spatial, self.distance
        reasons = (
            slight - c.SLIGHT_SHIFT(remembered),  # A slight shift begins.
            c.ONSET(worth * distance) - c.ONSET(remembered),  # A plain one does.
            c.SHIFT(worth * novelty),  # It gives way to another.
            worth * shift * (novelty > distance),  # It has ended.
        )
        self.count.mul_(1 - torch.stack(reasons).amax()).add_(count)

        mixture = Mixture(count / self.count.clamp_(max=c.MEASUREMENTS * self.enough))
        mixture.pool(self.moments, moments)
        self._spread.lerp_((count * novelty).clamp_(max=c.LARGEST_SPREAD), mixture.weight)
        return mixture

    def _between(self, one: Tensor, other: Tensor) -> Tensor:
        """Bhattacharyya's distance of normal distributions: the median layer's mean over channels.

        A change of light or colour may show in the first third of the layers alone.
        """
        first, second = one[1] + EPS, other[1] + EPS
        apart = (one[0] - other[0]).square() / (first + second) / 4
        unlike = ((first + second) / 2).log() / 2 - (first.log() + second.log()) / 4
        totals = (apart + unlike).cumsum(0)[self._last_channels]
        layers = totals.diff(prepend=totals.new_zeros(1)) / self._widths
        median = layers.sort().values[(len(layers) - 1) // 2]
        return median.maximum(c.SHALLOW_WEIGHT * layers[: (len(layers) + 2) // 3].mean())


def _sameness(answers: Prediction) -> Tensor:
    """The chance that two rows have the same top class."""
    votes = count_votes(*weighted_rows(answers))
    return votes.square().sum() / votes.sum().square().clamp_min(1)
