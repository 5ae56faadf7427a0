"""Takes the recent mean out of the logits that are returned, as far as it looks like a bias.

A shift lifts some classes whatever the input, and adapting removes only part of that. A stream
that really holds few or similar classes has a mean too, but a far larger one.
"""

import torch
from torch import Tensor

from tte_registry.engine.state import State
from tte_registry.engine.step import Step

MEMORY_SAMPLES = 128
LARGEST_BIAS = 0.25  # As a share of the logits' variance over classes.
LOG_PROBABILITY_FLOOR = -30.0  # Bounds the pull of one wild row, or of a masked class.


class Recentring:
    def __init__(self, state: State, num_classes: int) -> None:
        self._mean = state.zeros("recentring.mean", num_classes)
        self._variance = state.zeros("recentring.variance")

    def observe(self, step: Step, learns: Tensor) -> None:
        weight = 1 - torch.exp(learns * step.count(step.valid) / -MEMORY_SAMPLES)
        logits = step.log_probs.clamp_min(LOG_PROBABILITY_FLOOR)
        centred = logits - logits.mean(1, keepdim=True)
        self._mean.lerp_(step.mean(centred, step.valid), weight)
        self._variance.lerp_(step.mean(centred.square().mean(1), step.valid), weight)

    def bias(self) -> Tensor:
        """[K]. It fades to nothing as the mean's share of the variance nears `LARGEST_BIAS`."""
        share = self._mean.square().mean() / self._variance.clamp_min(1e-30)
        bias = self._mean * (1 - share / LARGEST_BIAS).clamp_min(0)
        return bias.clamp_min(-self._variance.sqrt())  # A class that the head holds down stays so.
