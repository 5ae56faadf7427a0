"""The settings of Test-Time Ensemble (Kim et al., ICLR 2025), and of our safeguards."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from tte_registry.errors import require_between, require_choice

Divergence = Literal["reverse", "forward", "none"]
Averaging = Literal["adaptive", "constant", "swa"]

PUBLISHED_BIAS_MOMENTUM = 0.99
MANY_CLASSES = 100
"""The safeguards have one set of constants from here up, and another below."""


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    """A moving average of the adapted weights, which predicts and teaches the adapter."""

    temperature: float | None = None
    """τ: the higher, the less a divergence lowers the momentum. None: by architecture."""
    dropout: float | None = None
    """On the head's input, in the adapter's passes only. None: by architecture."""
    ramp_samples: int = 6400
    """The momentum rises from 0 to `ensemble_momentum` over this many samples."""
    ensemble_momentum: float = 1.0
    bias_momentum: float | None = None
    """Per step. None: by the batch size and the number of classes."""
    debias_strength: float = 3.0
    divergence: Divergence = "reverse"
    averaging: Averaging = "adaptive"
    swa_interval: int = 1
    """With `averaging="swa"`, every this-many-th update joins the plain average."""
    single_pass: bool = False
    """Predict from the adapter's own features without dropout, which saves a forward pass."""

    cap: bool = True
    """De-biasing may smooth a target, but never changes its top class."""
    anchor: float = 0.02
    """The share of the way back to the source that the adapter moves per 64 samples."""
    watch: bool = True
    """The source answers until the adapter does better, and a collapse is rolled back."""
    recentre: bool = True
    """Among many classes, take a small recent mean out of the logits that are returned."""

    @classmethod
    def paper(cls, **settings: Any) -> Self:
        """TTE as published: without the safeguards."""
        safeguards_off = cls(cap=False, anchor=0.0, watch=False, recentre=False)
        return replace(safeguards_off, **{"bias_momentum": PUBLISHED_BIAS_MOMENTUM, **settings})

    def __post_init__(self) -> None:
        require_choice("divergence", self.divergence, get_args(Divergence))
        require_choice("averaging", self.averaging, get_args(Averaging))
        for name in ("single_pass", "cap", "watch", "recentre"):
            require_choice(name, getattr(self, name), (True, False))
        for name in ("ensemble_momentum", "anchor"):
            require_between(name, getattr(self, name), 0, 1)
        for name in ("ramp_samples", "debias_strength"):
            require_between(name, getattr(self, name), 0, math.inf)
        require_between("swa_interval", self.swa_interval, 1, math.inf)
        if self.bias_momentum is not None:
            require_between("bias_momentum", self.bias_momentum, 0, 1)
        if self.temperature is not None:
            require_between("temperature", self.temperature, 1e-6, math.inf)
        if self.dropout is not None:
            require_between("dropout", self.dropout, 0, 0.999)

    def for_architecture(self, *, transformer: bool) -> Self:
        """Fill in what was left open, from the paper's ViT or ResNet settings."""
        temperature, dropout = (10.0, 0.4) if transformer else (1.0, 0.9)
        return replace(
            self,
            temperature=temperature if self.temperature is None else self.temperature,
            dropout=dropout if self.dropout is None else self.dropout,
        )
