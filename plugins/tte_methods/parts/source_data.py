"""For the methods that read clean data once, before their first step."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import tte_registry as tte

Source = Iterable[Any]
"""One batch, or batches of inputs or of (inputs, labels). Labels are never read."""


def required(source: Source | None, method: str, purpose: str, instead: str = "") -> Source:
    if not isinstance(source, Iterable) or isinstance(source, str):
        given = "" if source is None else f", not {source!r}"
        raise tte.TTEError(
            f"{method} needs source=, batches of clean inputs for {purpose}{given}{instead}"
        )
    return source


def variance_and_mean(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Of each column, over the finite rows of all batches."""
    rows = torch.cat(list(batches))
    rows = rows[rows.isfinite().all(1)]
    if len(rows) < 2:
        raise tte.TTEError(f"source= must give at least 2 finite samples, and gave {len(rows)}")
    return torch.var_mean(rows, 0)
