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
from tte_registry.engine.tte.constants import (
    CREDIT_PER_CHANGE,
    LABELS_PER_CERTAINTY,
    MEASURED,
    MEASUREMENTS,
    MOST_VARIETY,
    NEEDED,
    ONSET,
    SHALLOW_WEIGHT,
    SHIFT,
    SLIGHT_SHIFT,
    TRUST,
    VARIETY,
)

FULL_BATCH = 32
SMALLEST_BATCH = 4
EPS = 1e-5


class BatchStatistics:
    """The batch has a share of the statistics: a fixed one, or else one that grows with it."""

    correction: Tensor | None = None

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
        self._layer_widths = torch.tensor(self._widths, device=device)
        self._last_channels = self._layer_widths.cumsum(0) - 1

        flat = flatten(stored, device).to(network.arithmetic.wide_dtype)
        self.record = state.add("statistics", flat, learnt=False)
        """Those in use. The network's layers hold views of it."""
        network.keep_statistics_in(self.record)
        self._raw = state.add("statistics.raw", self._stored, learnt=False)
        self._corrected = state.add("statistics.corrected", self._stored, learnt=False)
        self.count = state.zeros("statistics.count", learnt=False)
        """How many samples they remember."""
        self._corrected_count = state.zeros("statistics.corrected_count", learnt=False)
        self._variety = state.zeros("statistics.variety", learnt=False)
        """How far one sample's moments lie from the remembered ones."""
        self.shift = state.zeros("statistics.shift", learnt=False)
        """From 0 to 1: how far the inputs have shifted."""
        self.correction = state.zeros("statistics.correction", learnt=False)
        """From 0 to 1: how far the statistics in use follow them."""
        self._effect = state.zeros("statistics.effect", 2, learnt=False)
        self.changed, self._surer = self._effect
        """The share of labels that the correction changes, and the top probability's rise."""
        self._spatial = True
        """Whether the first layer sees many positions of a sample, as after a convolution."""

    def of(self, samples: Tensor, *, masked: bool) -> Statistics:
        return Statistics(unstored=self._network.lacks_statistics)

    @property
    def batch_size(self) -> int:
        return self._network.signature.gathered(MEASURED)

    @property
    def enough(self) -> Tensor:
        """How many samples tell a shift from chance. Large ones are measured in smaller batches."""
        return self.batch_size + (MEASURED - self.batch_size) * VARIETY(self._variety)

    def measure(
        self,
        run: Callable[[Tensor, Statistics], Prediction],
        samples: Tensor,
        may_hold: Callable[[Tensor], bool],
    ) -> None:
        """`run(samples, statistics)` makes a pass."""
        count, stored, raw = samples.sum(), self._stored, self._stored.clone()
        before = run(samples, self._supplying(partial(self._note, raw)))
        with only_if((count > 0) & raw.isfinite().all(), self.tensors):
            mixture = self._remember(raw, count)
            distance = self._remembered_distance
            shifted = distance > SLIGHT_SHIFT.start

            # Scenes that are alike hold the same many classes.
            depth = self._network.signature.dense * (1 - VARIETY(self._variety))
            shares = self._shallowness + (1 - self._shallowness) * depth
            # Moments from before the correction began would mislead it.
            self._corrected_count.add_(count).clamp_(max=self.count).mul_(shifted)
            since = _Mixture(count / self._corrected_count.maximum(count))
            corrected, effect = self._corrected.clone(), torch.zeros_like(self._effect)
            if may_hold(shifted):
                correct = partial(self._correct, corrected, since, shares)
                effect = _effect(before, run(samples & shifted, self._supplying(correct)))
            self._effect.lerp_(effect, mixture.weight)
            self._judge(distance)

            usable = shifted & corrected.isfinite().all()
            torch.where(usable, corrected, self._raw, out=self._corrected)
            in_use = stored.lerp(
                self._corrected, shares * self.correction * self._worth(self.count)
            )
            self.record.copy_(
                torch.cat([layer.flatten() for layer in in_use.split(self._widths, 1)])
            )

    def _remember(self, raw: Tensor, count: Tensor) -> "_Mixture":
        """The old is forgotten when a shift begins, gives way to another, or ends."""
        novelty, worth = self._distance(raw, self._raw), self._worth(count)
        distance = self._distance(raw, self._stored)
        begun = ONSET(worth * distance) - ONSET(self._remembered_distance)
        ended = worth * self.shift * (novelty > distance)
        self.count.mul_(1 - torch.stack([begun, SHIFT(worth * novelty), ended]).amax()).add_(count)
        mixture = _Mixture(count / self.count.clamp_(max=MEASUREMENTS * self.enough))
        mixture.pool(self._raw, raw)
        self._variety.lerp_((count * novelty).clamp_(max=MOST_VARIETY), mixture.weight)
        return mixture

    def _judge(self, distance: Tensor) -> None:
        """A needless correction changes few labels, and leaves the model less sure.

        A plain shift is corrected unless it looks like that. A slight one may be a run of one
        class, as may any in a network without convolutions, so it needs proof.
        """
        if not self._network.interface.task.has_logits:  # Its answers can prove nothing.
            self.correction.copy_(self.shift.copy_(SHIFT(distance)))
            return
        gain = self._surer.add(self.changed, alpha=CREDIT_PER_CHANGE)
        proof = TRUST(gain * self.count / (self.count + self.enough))
        plain, proven = SHIFT(distance) * self._spatial, SLIGHT_SHIFT(distance) * proof
        torch.maximum(plain, proven, out=self.shift)
        if not self._network.signature.dense:  # Among pixels or many labels, most never change.
            plain *= NEEDED(self.changed.add(self._surer, alpha=LABELS_PER_CERTAINTY))
        torch.maximum(plain, proven, out=self.correction)

    @property
    def tensors(self) -> list[Tensor]:
        judged = (
            self.count,
            self._corrected_count,
            self._variety,
            self.shift,
            self.correction,
            self._effect,
        )
        return [self.record, self._raw, self._corrected, *judged]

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
        self, corrected: Tensor, mixture: "_Mixture", shares: Tensor, layer: slice, moments: Tensor
    ) -> Tensor:
        pooled = mixture.pool(corrected[:, layer], moments)
        return self._stored[:, layer].lerp(pooled, shares[layer])

    def _worth(self, samples: Tensor) -> Tensor:
        """From 0 to 1. Too few samples look far by chance, and count for less."""
        return (samples / self.enough).clamp_(max=1)

    @property
    def _remembered_distance(self) -> Tensor:
        return self._worth(self.count) * self._distance(self._raw, self._stored)

    def _distance(self, one: Tensor, other: Tensor) -> Tensor:
        """Bhattacharyya's between normal distributions: the median layer's mean over channels.

        A change of light or colour may show in the first third of the layers alone.
        """
        first, second = one[1] + EPS, other[1] + EPS
        apart = (one[0] - other[0]).square() / (first + second) / 4
        unlike = ((first + second) / 2).log() / 2 - (first.log() + second.log()) / 4
        totals = (apart + unlike).cumsum(0)[self._last_channels]
        layers = totals.diff(prepend=totals.new_zeros(1)) / self._layer_widths
        median = layers.sort().values[(len(layers) - 1) // 2]
        shallow = SHALLOW_WEIGHT * layers[: (len(layers) + 2) // 3].mean()
        return median.maximum(shallow)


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


def _effect(before: Prediction, after: Prediction) -> Tensor:
    old, new = (prediction.logits.softmax(1).max(1) for prediction in (before, after))
    by_row = torch.stack([new.indices != old.indices, new.values - old.values])
    valid = before.valid & after.valid
    return by_row.where(valid, 0.0).flatten(1).sum(1) / valid.sum().clamp_min(1)


class _Mixture:
    def __init__(self, weight: Tensor) -> None:
        """New samples have `weight` in it."""
        self.weight, self._spread = weight, weight * (1 - weight)

    def pool(self, old: Tensor, new: Tensor) -> Tensor:
        """Make the `old` moments the mixture's."""
        apart = (old[0] - new[0]).square_()
        old.lerp_(new, self.weight)[1].addcmul_(apart, self._spread)
        return old
