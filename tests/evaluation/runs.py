"""Running the colour model, and reading what a run wrote."""

import csv

from tests.data.trees import MODEL
from tte_registry.evaluation.run import run
from tte_registry.evaluation.settings import Resources, Settings

ON_CPU = Resources(device="cpu")


def settings(data, **changes):
    """Tent with a rate at which every step shows in the predictions."""
    defaults = {"data": data, "model": MODEL, "method": "tent", "batch_size": 8, "lr": 0.05}
    return Settings.parse(defaults | changes)


def evaluate(data, out, **changes):
    return run(settings(data, **changes), out, ON_CPU)


def in_this_process(tasks):
    """An executor for sweeps that need no isolation."""
    for task in tasks:
        task.execute(ON_CPU)
        yield task, task.error("no result")


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def without_timing(result):
    return {key: value for key, value in result.items() if "second" not in key}
