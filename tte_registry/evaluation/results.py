"""What a run counts as it goes, and the files that hold it."""

import csv
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from tte_registry.atomic import replacing
from tte_registry.data.files import read_text
from tte_registry.errors import TTEError

logger = logging.getLogger(__name__)

FORMAT = 1
RESULT = "result.json"
PREDICTIONS = "predictions.csv"
MANIFEST = "sweep.json"


@dataclass
class Score:
    samples: int = 0
    labelled: int = 0
    correct: int = 0

    @property
    def top1(self) -> float | None:
        return 100 * self.correct / self.labelled if self.labelled else None

    def add(self, other: "Score") -> None:
        self.samples += other.samples
        self.labelled += other.labelled
        self.correct += other.correct


@dataclass
class Tally:
    """All of a run's state but the adapter's. It does not grow with the stream's length."""

    #: The segment in progress, and how many of its samples have been read.
    position: int = 0
    offset: int = 0
    seconds: float = 0.0
    total: Score = field(default_factory=Score)
    domains: dict[str, Score] = field(default_factory=dict)
    clean_top1: dict[str, float | None] = field(default_factory=dict)
    #: The adapter's running totals, summed across its resets.
    events: dict[str, int] = field(default_factory=dict)
    skipped_samples: int = 0
    #: The reason for each file that could not be read.
    skipped_files: dict[str, str] = field(default_factory=dict)
    timeline: list[dict[str, Any]] = field(default_factory=list)
    #: What has been seen since the timeline's last point.
    window: Score = field(default_factory=Score)
    window_selected: int = 0


def note_skipped(
    reasons: dict[str, str], skipped: Iterable[tuple[str, str]], folder: Path | None = None
) -> None:
    """Warn once of each unreadable file, and keep its reason. `folder` is any but the data's."""
    for file, reason in skipped:
        name = f"{folder}/{file}" if folder else file
        if name not in reasons:
            logger.warning("skipped %s: %s", name, reason)
            reasons[name] = reason


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format": FORMAT, **content}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise TTEError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise TTEError(f"{path} is not in format {FORMAT} of tte-registry's results")
    return content


def open_text(path: Path, mode: str = "w") -> IO[str]:
    """UTF-8, in which a file name that is not valid Unicode shows its bytes."""
    return path.open(mode, encoding="utf-8", errors="backslashreplace", newline="")


def write_csv_rows(file: IO[str], rows: Iterable[Sequence[object]]) -> None:
    """Write rows whose text no spreadsheet will take for a formula."""
    csv.writer(file).writerows([_as_text(cell) for cell in row] for row in rows)


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
