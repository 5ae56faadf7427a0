"""Grouping results into tables. Runs are averaged only if they differ in nothing but the seed."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from tte_registry.data.protocols import CORRUPTIONS
from tte_registry.errors import TTEError
from tte_registry.evaluation.report.tables import MEAN, Cell, Row, Table, caveats
from tte_registry.evaluation.results import MANIFEST, RESULT, read_json

T = TypeVar("T")

#: Runs share a table when they agree on these; any other difference makes a row.
_TABLE_SETTINGS = ("model", "weights", "stream", "corruptions", "severity", "limit")


@dataclass(frozen=True)
class Report:
    tables: list[Table]
    #: The runs of a sweep that failed or have not finished.
    missing: list[str]


@dataclass(frozen=True)
class _Run:
    result: dict[str, Any]
    given_label: str | None = None
    published: dict[str, float] = field(default_factory=dict)
    published_for: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.result["settings"]

    @property
    def is_plain(self) -> bool:
        """Plain folders have one domain each, so several of them share a table as columns."""
        return self.result["data"]["layout"] == "folder"

    @property
    def label(self) -> str:
        suffix = "+TTE" if self.result["adapter"].get("ensemble") else ""
        return self.given_label or self.settings["method"] + suffix

    @property
    def table_settings(self) -> dict[str, Any]:
        data = None if self.is_plain else self.settings["data"]
        return {"data": data} | {name: self.settings[name] for name in _TABLE_SETTINGS}

    @property
    def variant(self) -> dict[str, Any]:
        """The settings that tell rows apart, with the tables of options flattened."""
        flat = dict(self.settings)
        for table in ("options", "ensemble_options"):
            flat |= {f"{table}.{name}": value for name, value in flat.pop(table).items()}
        per_folder = ("classes", "restrict_classes") if self.is_plain else ()
        ignored = (*_TABLE_SETTINGS, "data", "seed", *per_folder)
        return {name: value for name, value in flat.items() if name not in ignored}


def collect(folder: Path) -> Report:
    """Every result under a folder; of a sweep's, only those that its latest start listed."""
    if not folder.is_dir():
        raise TTEError(f"{folder} is not a folder: give the --out of a run or of a sweep")
    runs, missing = [], []
    sweeps = sorted(path.parent for path in folder.rglob(MANIFEST))
    for sweep in sweeps:
        for entry in read_json(sweep / MANIFEST)["runs"]:
            if entry["folder"] and (path := sweep / entry["folder"] / RESULT).exists():
                details = entry["label"], entry["published"], entry["published_for"]
                runs.append(_Run(read_json(path), *details))
            else:
                missing.append(entry["name"])
    for path in sorted(folder.rglob(RESULT)):
        if not any(path.is_relative_to(sweep / "runs") for sweep in sweeps):
            runs.append(_Run(read_json(path)))
    if not runs:
        raise TTEError(f"{folder} holds no finished run ({RESULT})")
    # A copy of a run is not another seed.
    distinct = {(run.result["fingerprint"], run.label): run for run in runs}.values()
    return Report(_tables(distinct), missing)


def _groups(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _tables(runs: Iterable[_Run]) -> list[Table]:
    """No two get the same title, though every timm checkpoint is called model.safetensors."""
    groups = _groups(runs, lambda run: repr(run.table_settings))
    tables = [(_table(group), group[0].table_settings) for group in groups]
    titled = []
    for table, own in tables:
        namesakes = [settings for other, settings in tables if other.title == table.title]
        titled.append(replace(table, title=_qualified(table.title, own, namesakes)))
    return titled


def _table(runs: list[_Run]) -> Table:
    column_of = _folder_columns(runs)
    scores = {id(run): _scores(run, column_of) for run in runs}
    columns = list(dict.fromkeys(name for run in runs for name in scores[id(run)]))
    rows = []
    for same_label in _groups(runs, lambda run: run.label):
        for label, members in _split_variants(same_label):
            rows.append(_row(label, members, [scores[id(run)] for run in members], columns))
    first = runs[0]
    data = ", ".join(columns) if first.is_plain else Path(first.settings["data"]).name
    title = f"{first.settings['stream']} on {data}: {Path(first.result['weights']).name}"
    shown = [MEAN, *columns] if len(columns) > 1 else columns
    return Table(title, _notes(runs, rows, columns), shown, rows)


def _folder_columns(runs: list[_Run]) -> dict[str, str]:
    """A folder's name, or its whole path where that would be ambiguous."""
    paths = {run.settings["data"] for run in runs}
    names = [MEAN, *(Path(path).name for path in paths)]
    return {path: Path(path).name if names.count(Path(path).name) == 1 else path for path in paths}


def _scores(run: _Run, column_of: dict[str, str]) -> dict[str, tuple[float | None, float | None]]:
    """(measured, published) for each column that a run fills."""
    if run.is_plain:
        return {column_of[run.settings["data"]]: (run.result["top1"], run.published.get(MEAN))}
    return {
        name: (domain["top1"], run.published.get(MEAN if name == "mixed" else name))
        for name, domain in run.result["domains"].items()
    }


def _split_variants(runs: list[_Run]) -> list[tuple[str, list[_Run]]]:
    """Give runs of one label separate rows, named by the settings in which they differ."""
    variants = [run.variant for run in runs]

    def label(run: _Run) -> str:
        return _qualified(run.label, run.variant, variants)

    rows = []
    for group in _groups(runs, label):
        seeds = [(run.settings["data"], run.settings["seed"]) for run in group]
        if len(set(seeds)) == len(seeds):
            rows.append((label(group[0]), group))
        else:  # The same settings and seed twice: a file changed in between.
            rows += [(f"{label(run)} #{run.result['fingerprint'][:6]}", [run]) for run in group]
    return rows


def _qualified(name: str, own: dict[str, Any], namesakes: list[dict[str, Any]]) -> str:
    """A name, followed by its settings in which those that share the name differ."""
    keys = dict.fromkeys(key for settings in namesakes for key in settings)
    differing = [key for key in keys if len({repr(each.get(key)) for each in namesakes}) > 1]
    short = [key.rpartition(".")[2] for key in differing]
    shown = short if len(set(short)) == len(short) else differing
    details = ", ".join(
        f"{word}={own.get(key)}" for word, key in zip(shown, differing, strict=True)
    )
    return f"{name} ({details})" if details else name


def _row(
    label: str,
    runs: list[_Run],
    scores: list[dict[str, tuple[float | None, float | None]]],
    columns: list[str],
) -> Row:
    by_seed: dict[int, dict[str, float]] = {}
    published: dict[str, float] = {}
    for run, run_scores in zip(runs, scores, strict=True):
        for name, (measured, theirs) in run_scores.items():
            if measured is not None:
                by_seed.setdefault(run.settings["seed"], {})[name] = measured
            if theirs is not None:
                published[name] = theirs
    cells = {
        name: Cell([top1[name] for top1 in by_seed.values() if name in top1], published.get(name))
        for name in columns
    }
    if not runs[0].is_plain and set(columns) == set(CORRUPTIONS):
        published_mean = runs[0].published.get(MEAN)
    else:
        published_mean = fmean(published.values()) if len(published) == len(columns) else None
    means = [fmean(top1.values()) for top1 in by_seed.values() if len(top1) == len(columns)]
    return Row(label, {MEAN: Cell(means, published_mean), **cells}, [run.result for run in runs])


def _notes(runs: list[_Run], rows: list[Row], columns: list[str]) -> list[str]:
    counts = [len(row.cells[name].values) for row in rows for name in columns]
    if not any(counts):
        return ["No labels, so no accuracy: the predictions are in each run's predictions.csv."]
    seeds = "–".join(dict.fromkeys([str(min(counts)), str(max(counts))]))
    over = "one seed" if seeds == "1" else f"mean ± standard deviation over {seeds} seeds"
    first = runs[0]
    severity = "" if first.is_plain else f", severity {first.settings['severity']}"
    if first.result["protocol"]["schedule"] == "gradual":
        severity = ", all severities"
    notes = [f"Online top-1 in percent{severity}; {over}."]
    sizes = sorted({run.result["protocol"]["batch_size"] for run in runs} - {1})
    if sizes and first.settings["stream"] == "batch-size-1":
        notes.append(f"Not batch size 1: batch_size was set to {', '.join(map(str, sizes))}.")
    if theirs := next((run.published_for for run in runs if run.published), None):
        notes.append(f"In parentheses: as published for {theirs}.")
    generated = any(run.result["data"]["generated"] for run in runs)
    skipped = {(run.settings["data"], file) for run in runs for file in run.result["skipped_files"]}
    return notes + caveats(first.settings["limit"], generated, [f for _, f in sorted(skipped)])
