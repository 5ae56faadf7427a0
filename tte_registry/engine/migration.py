"""Brings a state that release 0.1.0 saved into the present format."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tte_registry.engine.tte.constants import MEMORY, PRIOR, TRUST

# What version 1 did not have, or had under the same name with another meaning.
NEW = (
    "lessons",
    "screen.",
    "statistics",
    "stats.work",
    "stats.adapted_share",
    "watch.",
    "recentring.",
)
# Its constants.
GRACE_SAMPLES = 128  # Until then its ensemble answered, unproven.
FULL_GAIN = 0.04
LARGEST_BIAS = 0.25


def from_version_1(old: Mapping[str, Tensor], initial: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All that was learnt is kept, and the same weights answer. `initial` is a new adapter's."""
    old = {name: _retyped(name, t, initial.get(name, t)) for name, t in old.items()}
    new = {name: tensor for name, tensor in initial.items() if name.startswith(NEW)}
    new |= {name: t for name, t in old.items() if not name.startswith(("watch.", "recentring."))}
    if not old.get("stats.samples", 0):
        return new
    new["stats.work"] = old["stats.samples"]  # It was not counted, beyond the answers.
    if "statistics" in old and "statistics" in initial:
        new["statistics"] = old["statistics"].to(initial["statistics"].dtype)
        if "statistics.correction" in initial:
            moved = not torch.allclose(new["statistics"], initial["statistics"].cpu())
            new["statistics.correction"] = torch.tensor(float(moved))
    if "watch.trusted" in old and "watch.trust" in initial:
        new |= _watch(old, initial)
    if "recentring.mean" in old and "recentring.bias" in initial:
        bias = _bias(old["recentring.mean"], old["recentring.variance"])
        new["recentring.sums"] = _as_recent_mean(bias)
        # The bias was applied whole, and is now scaled by the trust.
        trust = new.get("watch.trust", torch.ones(()))
        new["recentring.bias"] = torch.where(trust > 0, bias / trust, bias)
    return new


def _retyped(name: str, stored: Tensor, initial: Tensor) -> Tensor:
    # ReCAP's was always [K, K]. It is not learnt, and has just been made again from `source=`.
    if name.endswith(".coupling") and stored.shape == initial.shape[:1] * 2 != initial.shape:
        return initial
    # Adam's count, and more if that was torch's default.
    return stored.to(initial.dtype) if stored.dtype == torch.float64 else stored


def _watch(old: Mapping[str, Tensor], initial: Mapping[str, Tensor]) -> dict[str, Tensor]:
    trust = old["watch.trusted"] * old["watch.gain"].float() / FULL_GAIN
    new = {
        "watch.pace": old["watch.pace"],
        "watch.trust": trust.maximum(old["stats.samples"] < GRACE_SAMPLES),
        "watch.gain": _as_recent_mean(
            (TRUST.start + trust * (TRUST.end - TRUST.start)) * (trust > 0) / old["watch.pace"]
        ),
    }
    if "ensemble.weights" in old and old["ensemble.weights"].shape == initial["watch.good"].shape:
        new["watch.good"] = initial["watch.good"].cpu().lerp(old["ensemble.weights"], trust)
    return new


def _bias(mean: Tensor, variance: Tensor) -> Tensor:
    share = mean.square().mean() / variance.clamp_min(1e-30)
    return (mean * (1 - share / LARGEST_BIAS).clamp_min(0)).clamp_min(-variance.sqrt()).float()


def _as_recent_mean(value: Tensor) -> Tensor:
    return torch.stack([value * (MEMORY + PRIOR), torch.full_like(value, MEMORY)])
