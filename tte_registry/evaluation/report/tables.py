"""A table of accuracies, before it takes any format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from tte_registry.data.protocols import CORRUPTIONS

MEAN = "mean"

_ABBREVIATIONS = (
    "Gauss Shot Impul Defoc Glass Motion Zoom Snow Frost Fog Brit Contr Elast Pixel JPEG"
)
_SHORT_NAMES = dict(zip(CORRUPTIONS, _ABBREVIATIONS.split(), strict=True))


def short_name(domain: str) -> str:
    return _SHORT_NAMES.get(domain, domain)


def caveats(limit: int | None, generated: bool, skipped: Sequence[str] = ()) -> list[str]:
    """What keeps a figure from being compared with a published one."""
    notes = [f"Reduced run: {limit:,} samples per domain."] if limit else []
    if generated:
        notes.append("Generated corruptions in the style of ImageNet-C, not ImageNet-C.")
    if skipped:
        names = ", ".join([*skipped[:5], "…"] if len(skipped) > 5 else skipped)
        notes.append(f"Unreadable images were skipped ({len(skipped):,}): {names}")
    return notes


@dataclass(frozen=True)
class Cell:
    #: One for each seed.
    values: list[float] = field(default_factory=list)
    published: float | None = None

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def std(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None

    def parts(self) -> list[str]:
        """The mean, then the deviation and the published figure where there are any."""
        parts = ["–" if self.mean is None else f"{self.mean:.1f}"]
        if self.std is not None:
            parts.append(f"± {self.std:.1f}")
        if self.published is not None:
            parts.append(f"({self.published:.1f})")
        return parts

    def __str__(self) -> str:
        return " ".join(self.parts())


@dataclass(frozen=True)
class Row:
    label: str
    cells: dict[str, Cell]
    #: The contents of the result files behind the cells.
    results: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    title: str
    notes: list[str]
    columns: list[str]
    rows: list[Row]

    def text(self) -> list[list[str]]:
        """The heading and the rows, as strings that still need a format's escaping."""
        heading = ["method", *map(short_name, self.columns)]
        body = [[row.label, *(str(row.cells[name]) for name in self.columns)] for row in self.rows]
        return [heading, *body]
