"""Which statistics BatchNorm takes: the batch's, as published, or remembered ones."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tte_kernels
from tte_registry.engine.drift import Drift, Mixture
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
    NEEDED,
    SHIFT,
    SLIGHT_SHIFT,
    TRUST,
)

FULL_BATCH = 32
SMALLEST_BATCH = 4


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
        self.drift = Drift(network, state, self._stored, self._widths)

        flat = flatten(stored, device).to(network.arithmetic.wide_dtype)
        self.record = state.add("statistics", flat, learnt=False)
        """Those in use. The network's layers hold views of it."""
        network.keep_statistics_in(self.record)
        self._corrected = state.add("statistics.corrected", self._stored, learnt=False)
        self._corrected_count = state.zeros("statistics.corrected_count", learnt=False)
        self.shift = state.zeros("statistics.shift", learnt=False)
        """From 0 to 1: how far the inputs have shifted."""
        self.correction = state.zeros("statistics.correction", learnt=False)
        """From 0 to 1: how far the statistics in use follow them."""
        self._effect = state.zeros("statistics.effect", 2, learnt=False)
        self.changed, self._surer = self._effect
        """The share of labels that the correction changes, and the top probability's rise."""

    def of(self, samples: Tensor, *, masked: bool) -> Statistics:
        return Statistics(unstored=self._network.lacks_statistics)

    def measure(
        self,
        run: Callable[[Tensor, Statistics], Prediction],
        samples: Tensor,
        may_hold: Callable[[Tensor], bool],
    ) -> None:
        """`run(samples, statistics)` makes a pass."""
        drift, count, raw = self.drift, samples.sum(), self._stored.clone()
        before = run(samples, self._supplying(partial(self._note, raw)))
        with only_if((count > 0) & raw.isfinite().all(), self.tensors):
            mixture = drift.take_in(raw, count, before, self.shift)
            distance = drift.distance
            shifted = distance > SLIGHT_SHIFT.start

            # Dense scenes that are alike hold the same many classes.
            depth = self._network.signature.dense * (1 - drift.variety)
            shares = self._shallowness + (1 - self._shallowness) * depth
            # Moments from before the correction began would mislead it.
            self._corrected_count.add_(count).clamp_(max=drift.count).mul_(shifted)
            since = Mixture(count / self._corrected_count.maximum(count))
            corrected, effect = self._corrected.clone(), torch.zeros_like(self._effect)
            if may_hold(shifted):
                correct = partial(self._correct, corrected, since, shares)
                effect = _effect(before, run(samples & shifted, self._supplying(correct)))
            self._effect.lerp_(effect, mixture.weight)
            self._judge(distance)

            usable = shifted & corrected.isfinite().all()
            torch.where(usable, corrected, drift.moments, out=self._corrected)
            strength = self.correction * drift.worth(drift.count)
            layers = self._stored.lerp(self._corrected, shares * strength).split(self._widths, 1)
            self.record.copy_(torch.cat([layer.flatten() for layer in layers]))

    def _judge(self, distance: Tensor) -> None:
        """A needless correction changes few labels, and leaves the model less sure.

        A plain shift is corrected unless it looks like that. A slight one may be a run of one
        class, as may any in a network without convolutions, so it needs proof.
        """
        if not self._network.interface.task.has_logits:  # Its answers can prove nothing.
            self.correction.copy_(self.shift.copy_(SHIFT(distance)))
            return
        gain = self._surer.add(self.changed, alpha=CREDIT_PER_CHANGE)
        proof = TRUST(gain * self.drift.count / (self.drift.count + self.drift.enough))
        plain, proven = SHIFT(distance) * self.drift.spatial, SLIGHT_SHIFT(distance) * proof
        torch.maximum(plain, proven, out=self.shift)
        if not self._network.signature.dense:  # Among pixels or many labels, most never change.
            plain *= NEEDED(self.changed.add(self._surer, alpha=LABELS_PER_CERTAINTY))
        torch.maximum(plain, proven, out=self.correction)

    @property
    def tensors(self) -> list[Tensor]:
        judged = self.shift, self.correction, self._effect
        return [self.record, self._corrected, self._corrected_count, *judged, *self.drift.tensors]

    def _supplying(self, supply: Callable[[slice, Tensor], Tensor]) -> Statistics:
        """`supply` gets a layer's channels and its input's moments, and gives those to use."""

        def by_place(place: int, input: Tensor, rows: Tensor | None) -> Tensor:
            if not place:
                self.drift.spatial = input.shape[2:].numel() > 1
            start = sum(self._widths[:place])
            moments = tte_kernels.moments(input, self._network.backend, rows=rows)
            return supply(slice(start, start + self._widths[place]), moments)

        return Statistics(unstored=self._network.lacks_statistics, supply=by_place)

    def _note(self, raw: Tensor, layer: slice, moments: Tensor) -> Tensor:
        raw[:, layer] = moments
        return self._stored[:, layer]

    def _correct(
        self, corrected: Tensor, mixture: Mixture, shares: Tensor, layer: slice, moments: Tensor
    ) -> Tensor:
        pooled = mixture.pool(corrected[:, layer], moments)
        return self._stored[:, layer].lerp(pooled, shares[layer])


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
