"""Every benchmark runs on the GPU if there is one, and all of them end in one table of ratios."""

import platform
from itertools import cycle
from statistics import median

import pytest
import torch
from rich.console import Console
from rich.table import Table

from benchmarks.device import ON_GPU, wait

BASELINES = ("baseline", "autocast", "compiled")
CASES = pytest.StashKey[dict]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "compare" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark)


@pytest.fixture
def compare(request, benchmark):
    """Time the variants of one case in turns, so that a machine's drift affects all alike.

    Each `work` takes `steps` steps. Returns each variant's row of the table, to add to.
    """

    def run(case, works, *, rounds, steps=1):
        turns = cycle(works.values())

        def take_turn():
            next(turns)()
            wait()

        wait()
        benchmark.group = case
        benchmark.pedantic(take_turn, rounds=rounds * len(works))
        seconds = [total / steps for total in benchmark.stats.stats.data]
        rows = {name: {"seconds": seconds[i :: len(works)]} for i, name in enumerate(works)}
        benchmark.extra_info["variants"] = request.config.stash.setdefault(CASES, {})[case] = rows
        return rows

    return run


def pytest_terminal_summary(terminalreporter, config):
    if CASES not in config.stash:
        return
    table = Table("Case", "Variant", title=f"{hardware()}; torch {torch.__version__}", box=None)
    for heading in ("ms", "Spread", *(f"× {name}" for name in BASELINES), "Selected", "Peak MB"):
        table.add_column(heading, justify="right")
    table.add_column("Note")
    for case, rows in config.stash[CASES].items():
        for place, (variant, row) in enumerate(rows.items()):
            seconds = row["seconds"]
            table.add_row(
                "" if place else case,
                variant,
                f"{1000 * median(seconds):.3f}",
                f"{(max(seconds) - min(seconds)) / median(seconds):.0%}",
                *(speed_up(rows[name], row) if name in rows else "" for name in BASELINES),
                f"{row['selected']:.0%}" if "selected" in row else "",
                f"{row['peak'] / 2**20:.0f}" if "peak" in row else "",
                row.get("note", ""),
            )
    console = Console(width=180)
    with console.capture() as captured:
        console.print(table)
    terminalreporter.write(captured.get())


def speed_up(baseline, row):
    """The median, over the rounds, of the ratio within a round."""
    pairs = zip(baseline["seconds"], row["seconds"], strict=True)
    return f"{median(theirs / ours for theirs, ours in pairs):.2f}"


def hardware():
    if ON_GPU:
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"
