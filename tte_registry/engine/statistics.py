"""Which statistics BatchNorm takes: the batch's, as published, or remembered ones."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tte_kernels
from tte_registry.engine.hooks import Hooks
from tte_registry.engine.model.batch_norm import Statistics, stored_statistics
from tte_registry.engine.model.flat import flatten
from tte_registry.engine.model.network import Network
from tte_registry.engine.passes.passes import Prediction
from tte_registry.engine.settings import Settings
from tte_registry.engine.state import State, only_if
from tte_registry.engine.tte.constants import MEASURED, MEASUREMENTS, SHIFT

FULL_BATCH = 32
SMALLEST_BATCH = 4
EPS = 1e-5


class BatchStatistics:
    """The batch has a share of the statistics: a fixed one, or else one that grows with it."""

    shift: Tensor | None = None

    def __init__(self, network: Network, state: State, share: float | None) -> None:
        self._share, self._unstored = share, network.lacks_statistics
        stored = stored_statistics(network.plain) if share != 0 else []
        self.record = state.add("statistics", flatten(stored, state.device)) if stored else None
        """A moving average of the statistics as they were used, for `export`."""
        self.form = "none" if not network.has_batch_norm else "source" if share == 0 else "batch"
        self.tensors = [] if self.record is None else [self.record]

    def of(self, samples: Tensor, *, masked: bool) -> Statistics:
        share: float | Tensor | None = self._share
        if share is None:
            share = _automatic_share(samples)
            share = share if masked else float(share)
        return Statistics(share, self._share is not None, None, self.record, self._unstored)


class RememberedStatistics:
    """Statistics of earlier inputs, with which BatchNorm is an ordinary frozen layer.

    Now and then a batch of gathered samples is measured. A first pass, with the stored
    statistics, shows whether the inputs have shifted. If so, a second corrects them layer by layer.
    Moments are [2, channels]: the means and the variances of all layers, one after another.
    """

    form = "remembered"

    def __init__(self, network: Network, state: State) -> None:
        stored, device = stored_statistics(network.plain), state.device
        self._network, self._widths = network, [len(mean) for mean in stored[::2]]
        self._stored = torch.stack([flatten(stored[::2], device), flatten(stored[1::2], device)])
        # Deep statistics mostly say which classes are present, so they keep the stored ones.
        last = max(1, len(self._widths) - 1)
        shares = [
            1 - place / last for place, width in enumerate(self._widths) for _ in range(width)
        ]
        self._shallowness = torch.tensor(shares, dtype=torch.float32, device=device)

        flat = flatten(stored, device).to(network.arithmetic.wide_dtype)
        self.record = state.add("statistics", flat, learnt=False)
        """Those in use. The network's layers hold views of it."""
        network.keep_statistics_in(self.record)
        self._raw = state.add("statistics.raw", self._stored, learnt=False)
        self._corrected = state.add("statistics.corrected", self._stored, learnt=False)
        self.count = state.zeros("statistics.count", learnt=False)
        """How many samples they remember."""
        self.shift = state.zeros("statistics.shift", learnt=False)
        """From 0 to 1: how far the inputs have shifted, and so how far they are corrected."""
        self.changed = state.zeros("statistics.changed", learnt=False)
        """The share of labels that the whole correction changes."""
        self._surer = state.zeros("statistics.surer", learnt=False)
        """How far it raises the top class's probability."""
        self._spatial = True
        """Whether the first layer sees many positions of a sample, as after a convolution."""

    def of(self, samples: Tensor, *, masked: bool) -> Statistics:
        return Statistics(unstored=self._network.lacks_statistics)

    @property
    def batch_size(self) -> int:
        return self._network.signature.gathered(MEASURED)

    def measure(
        self,
        run: Callable[[Tensor, Statistics], Prediction],
        samples: Tensor,
        may_hold: Callable[[Tensor], bool],
    ) -> None:
        """`run(samples, statistics)` makes a pass."""
        count, stored, size = samples.sum(), self._stored, self.batch_size
        raw = stored.clone()
        before = run(samples, self._supplying(partial(self._note, raw)))

        # A batch that is far from what is remembered means a new shift, and the old is forgotten.
        surprise = SHIFT(self._distance(raw, self._raw) * count / size)
        with only_if((count > 0) & raw.isfinite().all(), self.tensors):
            self.count.mul_(1 - surprise).add_(count).clamp_(max=MEASUREMENTS * size)
            weight = count / self.count
            self._raw.copy_(_pooled(self._raw, raw, weight))
            distance = self._distance(self._raw, stored)
            self.shift.copy_(SHIFT(distance * (self.count / size).clamp(max=1)))

            # Each image of a dense task holds many classes.
            shares = self._shallowness + (1 - self._shallowness) * self._network.signature.dense
            corrected, shifted = self._corrected.clone(), self.shift > 0
            if may_hold(shifted):
                correct = partial(self._correct, corrected, weight, shares)
                after = run(samples & shifted, self._supplying(correct))
                self.changed.lerp_(_changed(before, after), weight * shifted)
                self._surer.lerp_(_sureness(after) - _sureness(before), weight * shifted)
            if not self._spatial:  # Then a run of one class looks like a shift in every layer.
                self.shift.mul_(self._surer > 0)
            usable = shifted & corrected.isfinite().all()
            torch.where(usable, corrected, self._raw, out=self._corrected)
            in_use = stored.lerp(self._corrected, shares * self.shift).split(self._widths, 1)
            self.record.copy_(torch.cat([layer.flatten() for layer in in_use]))

    @property
    def tensors(self) -> list[Tensor]:
        return [
            self.record,
            self._raw,
            self._corrected,
            self.count,
            self.shift,
            self.changed,
            self._surer,
        ]

    def _supplying(self, supply: Callable[[slice, Tensor], Tensor]) -> Statistics:
        """`supply` gets a layer's channels and its input's moments, and gives those to use."""

        def by_place(place: int, input: Tensor, rows: Tensor | None) -> Tensor:
            if not place:
                self._spatial = input.shape[2:].numel() > 1
            start = sum(self._widths[:place])
            moments = tte_kernels.moments(input, self._network.backend, rows=rows)
            return supply(slice(start, start + self._widths[place]), moments)

        return Statistics(unstored=self._network.lacks_statistics, supply=by_place)

    def _note(self, raw: Tensor, layer: slice, moments: Tensor) -> Tensor:
        raw[:, layer] = moments
        return self._stored[:, layer]

    def _correct(
        self, corrected: Tensor, weight: Tensor, shares: Tensor, layer: slice, moments: Tensor
    ) -> Tensor:
        corrected[:, layer] = _pooled(corrected[:, layer], moments, weight)
        return self._stored[:, layer].lerp(corrected[:, layer], shares[layer])

    def _distance(self, one: Tensor, other: Tensor) -> Tensor:
        """Bhattacharyya's between normal distributions: the median layer's mean over channels."""
        first, second = one[1] + EPS, other[1] + EPS
        apart = (one[0] - other[0]).square() / (first + second) / 4
        unlike = ((first + second) / 2).log() / 2 - (first.log() + second.log()) / 4
        layers = torch.stack([part.mean() for part in (apart + unlike).split(self._widths)])
        return layers.sort().values[(len(layers) - 1) // 2]


def choose_statistics(
    network: Network, state: State, hooks: Hooks, settings: Settings
) -> BatchStatistics | RememberedStatistics:
    share: float | None = 0.0
    if settings.norm_stats != "auto":
        share = float(settings.norm_stats == "batch")
    elif hooks.has_loss or hooks.owns_step or hooks.has("tte_statistics"):
        share = hooks.first("tte_statistics")
    share = share if network.has_batch_norm else 0.0
    if share is None and settings.guarded and stored_statistics(network.plain):
        return RememberedStatistics(network, state)
    return BatchStatistics(network, state, share)


def _automatic_share(samples: Tensor) -> float | Tensor:
    """None for a handful of finite `samples`, and all for a full batch, as the authors intend."""
    if len(samples) < SMALLEST_BATCH:
        return 0.0
    count = samples.sum()
    share = count / (count + FULL_BATCH) * (count >= SMALLEST_BATCH)
    return torch.where(count >= FULL_BATCH, 1.0, share)


def _changed(before: Prediction, after: Prediction) -> Tensor:
    differ = (before.logits.argmax(1) != after.logits.argmax(1)) & after.valid
    return differ.sum(dtype=torch.float32) / after.valid.sum().clamp_min(1)


def _sureness(prediction: Prediction) -> Tensor:
    tops = prediction.logits.softmax(1).amax(1).where(prediction.valid, 0.0)
    return tops.sum() / prediction.valid.sum().clamp_min(1)


def _pooled(old: Tensor, new: Tensor, weight: Tensor) -> Tensor:
    """The moments of a mixture, in which `new` has `weight`."""
    pooled = old.lerp(new, weight)
    pooled[1].addcmul_((old[0] - new[0]).square(), weight * (1 - weight))
    return pooled
