"""Accuracy and cost on real data. docs/results.md has the results, and says what DATA must hold.

    python -m benchmarks.accuracy.run DATA --half held-out --streams 'vit/*' --contenders auto

Each row is stored as soon as it is done, and a row that is stored already is not run again.
"""

import argparse
import json
import time
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import get_args

import torch

import tte_registry as tte
from benchmarks.accuracy.contenders import DEFAULTS, RIVALS, Answer, contender
from benchmarks.accuracy.material import Material, clean_sample, material
from benchmarks.accuracy.streams import STREAMS, Half
from benchmarks.rows import Row, store

ROWS = Path(__file__).parents[1] / "results" / "accuracy.jsonl"
CLEAN_SAMPLES = 256
TIMED_SOURCE_EVERY = 8
STATS = ("cost", "source_samples", "selected_samples", "rollbacks")
GAUGES = ("adapted_share", "agreement", "gain", "shift")
GAUGED_SAMPLES = 64


def measure(answer: Answer, source: Answer, stream: Material, batch_size: int) -> Row:
    """The source takes turns with the contender, so that a machine's drift affects both alike."""
    hits, seconds, source_seconds, source_samples = [], 0.0, 0.0, 0
    readings = []
    batches = zip(stream.images.split(batch_size), stream.labels.split(batch_size), strict=True)
    for step, (images, labels) in enumerate(batches):
        start = time.process_time()
        hits.append(answer(images).argmax(1) == labels)
        middle = time.process_time()
        seconds += middle - start
        if step % TIMED_SOURCE_EVERY == 1:
            source(images)
            source_seconds += time.process_time() - middle
            source_samples += len(images)
        if isinstance(answer, tte.Adapter) and (step + 1) * batch_size % GAUGED_SAMPLES == 0:
            readings.append(asdict(answer.stats))
    right = 100.0 * torch.cat(hits)
    stats = asdict(answer.stats) if isinstance(answer, tte.Adapter) else {}
    return {
        "top_1": round(right.mean().item(), 2),
        "quarters": [round(part.mean().item(), 1) for part in right.chunk(4)],
        "cpu_seconds": round(seconds, 3),
        "source_cpu_seconds": round(source_seconds * len(right) / source_samples, 3),
        **{name: stats[name] for name in STATS if name in stats},
        **{
            name: round(fmean(reading[name] for reading in readings), 3)
            for name in GAUGES
            if stats.get(name) is not None
        },
        **({} if stats.get("shift") is None else {"shift_by_quarter": _by_quarter(readings)}),
    }


def _by_quarter(readings: list[Row]) -> list[float]:
    shifts = torch.tensor([reading["shift"] for reading in readings])
    return [round(part.mean().item(), 2) for part in shifts.tensor_split(4)]


def stored_rows(path: Path = ROWS) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--half", choices=get_args(Half))
    parser.add_argument("--streams", nargs="+", default=["*"], help="names, with wildcards")
    parser.add_argument("--contenders", nargs="+", default=[*RIVALS, *DEFAULTS])
    parser.add_argument("--rows", type=Path, default=ROWS)
    options = parser.parse_args()
    torch.set_num_threads(1)

    done = {(row["half"], row["case"], row["contender"]) for row in stored_rows(options.rows)}
    for stream in STREAMS:
        wanted = any(fnmatchcase(stream.name, pattern) for pattern in options.streams)
        names = [n for n in options.contenders if (stream.half, stream.name, n) not in done]
        if not (names and wanted and options.half in (None, stream.half)):
            continue
        made = material(options.data, stream)
        source, first = tte.adapt(made.model, "source"), made.images[: stream.batch_size]
        source(first)
        for name in names:
            torch.manual_seed(0)
            clean = partial(clean_sample, options.data, stream, CLEAN_SAMPLES)
            try:
                answer = contender(name, made.model, stream.batch_size, clean)
                if isinstance(answer, tte.Adapter):
                    answer.predict(first)  # Setting up happens once, however long the stream.
                row = measure(answer, source, made, stream.batch_size)
            except tte.TTEError as error:
                row = {"error": str(error)}
            store(options.rows, {"case": stream.name, "contender": name, **asdict(stream), **row})
            print(stream.half, stream.name, name, row, flush=True)


if __name__ == "__main__":
    main()
