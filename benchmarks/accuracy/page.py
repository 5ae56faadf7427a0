"""Writes the tables of docs/results.md, and the picture of accuracy against cost, from the rows.

python -m benchmarks.accuracy.page
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, median

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.accuracy.contenders import ABLATIONS, DEFAULTS, DEYO_AS_PUBLISHED, RIVALS
from benchmarks.accuracy.material import VISION_TRANSFORMERS
from benchmarks.accuracy.run import stored_rows
from benchmarks.accuracy.segmentation import CONTENDERS, SCENE_ROWS
from benchmarks.accuracy.streams import STREAMS, Stream
from benchmarks.rows import Row

DOCS = Path(__file__).parents[2] / "docs"
PICTURED = "vit/photos/speckle/shuffled/8"
MISSING = "–"

Results = dict[Stream, dict[str, Row]]


def results(half: str) -> Results:
    rows = [row for row in stored_rows() if row["half"] == half and "top_1" in row]
    found = {s: {r["contender"]: r for r in rows if r["case"] == s.name} for s in STREAMS}
    return {stream: some for stream, some in found.items() if stream.half == half and some}


def table(headings: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = [[f"{v:.1f}" if isinstance(v, float) else str(v) for v in line] for line in lines]
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (headings, rule, *cells))


def label(stream: Stream) -> str:
    name = re.sub(r"/none(\+none)*/", "/", stream.name)
    return name.replace("/", ", ") + (" (clean)" * stream.clean)


def cost(rows: Iterable[Row]) -> float:
    seconds, source = zip(*((r["cpu_seconds"], r["source_cpu_seconds"]) for r in rows), strict=True)
    return sum(seconds) / sum(source)


def accuracies(half: Results) -> str:
    names = [*RIVALS, *DEFAULTS]
    lines = [
        [label(stream), stream.samples, *(rows.get(n, {}).get("top_1", MISSING) for n in names)]
        for stream, rows in half.items()
    ]
    return table(["Model, images, shift, order, batch", "Samples", *names], lines)


def summary(half: Results) -> str:
    groups = {
        "All": list(half),
        "Shifted": [stream for stream in half if not stream.clean],
        "Clean": [stream for stream in half if stream.clean],
        "ViT": [stream for stream in half if stream.model in VISION_TRANSFORMERS],
    }
    lines = []
    for group, streams in groups.items():
        some = [half[stream] for stream in streams]
        names = "source", DEYO_AS_PUBLISHED, "auto"
        best = fmean(max(rows[n]["top_1"] for n in RIVALS if n in rows) for rows in some)
        means = [fmean(rows[name]["top_1"] for rows in some) for name in names]
        costs = [f"{cost(rows[name] for rows in some):.2f}" for name in names[1:]]
        lines.append([f"{group} ({len(some)})", *means[:2], best, means[2], *costs])
    rivals = ["source", "DeYO+TTE", "Best rival for each stream"]
    return table(["Streams", *rivals, "auto", "Cost of DeYO+TTE", "Cost of auto"], lines)


def gauges(half: Results) -> str:
    lines = []
    for stream, rows in half.items():
        auto, gain = rows["auto"], rows["auto"]["top_1"] - rows["source"]["top_1"]
        shares = (f"{auto[name]:.2f}" for name in ("shift", "cost"))
        lines.append([label(stream), gain, float(auto["gain"]), *shares, f"{cost([auto]):.2f}"])
    return table(["Stream", "True gain", "`gain`", "`shift`", "`cost`", "Timed cost"], lines)


def onsets(half: Results) -> str:
    lines = []
    for stream, rows in half.items():
        source, auto = (rows[name]["top_1"] for name in ("source", "auto"))
        shifts = " / ".join(f"{shift:.2f}" for shift in rows["auto"]["shift_by_quarter"])
        lines.append([label(stream), source, auto, float(rows["auto"]["gain"]), shifts])
    return table(["Stream", "source", "auto", "`gain`", "`shift`, by quarter"], lines)


def ablations(half: Results) -> str:
    lines = []
    for name in ABLATIONS:
        changes = [rows[name]["top_1"] - rows["auto"]["top_1"] for rows in half.values()]
        harm = min(rows[name]["top_1"] - rows["source"]["top_1"] for rows in half.values())
        lines.append([name, fmean(changes), min(changes), max(changes), harm])
    return table(["Variant", "Mean change", "Worst", "Best", "Worst beside the source"], lines)


def scenes() -> str:
    lines = [
        [row[key] for key in ("case", "samples", *CONTENDERS)] for row in stored_rows(SCENE_ROWS)
    ]
    return table(["Scenes", "Frames", *CONTENDERS], lines)


def picture(half: Results) -> Figure:
    """The means of the contenders that met every stream, and all methods on one of them."""
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    means, one = figure.subplots(1, 2, width_ratios=(1, 2))
    _scatter(means, list(half.values()), f"The mean of {len(half)} held-out streams")
    stream = next(stream for stream in half if stream.name == PICTURED)
    _scatter(one, [half[stream]], f"One of them: {label(stream)}")
    return figure


def _scatter(axes: Axes, streams: list[dict[str, Row]], title: str) -> None:
    points = sorted(
        (cost(rows[name] for rows in streams), fmean(rows[name]["top_1"] for rows in streams), name)
        for name in set.intersection(*map(set, streams)) - set(ABLATIONS)
    )
    middle = median(y for _, y, _ in points)
    for upper in (True, False):
        # The names stand in two even rows, lest they cover each other.
        row = [point for point in points if (point[1] > middle) == upper]
        for place, (x, y, name) in enumerate(row):
            colour = {"auto": "C3", "source": "0.3"}.get(name, "C0")
            axes.scatter(x, y, color=colour, s=70 if name == "auto" else 18, zorder=4)
            axes.annotate(
                name.replace(", ", ",\n"),
                (x, y),
                ((place + 0.5) / len(row), 0.93 if upper else 0.07),
                textcoords="axes fraction",
                ha="center",
                va="center",
                fontsize=8,
                color=colour,
                arrowprops={"arrowstyle": "-", "color": "0.8", "linewidth": 0.5},
            )
    axes.set(xscale="log", xlabel="CPU time over the source's", ylabel="top-1, %")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.margins(0.05, 0.4)
    axes.set_title(title, fontsize=10)


def main() -> None:
    held_out, page = results("held-out"), DOCS / "results.md"
    tables = {
        "summary": summary(held_out),
        "held-out": accuracies(held_out),
        "gauges": gauges(held_out),
        "onsets": onsets(results("onset")),
        "ablations": ablations(held_out),
        "scenes": scenes(),
    }
    marked = re.compile(r"(<!-- (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda m: f"{m[1]}{tables[m[2]]}\n{m[3]}", page.read_text()))
    picture(held_out).savefig(DOCS / "images" / "accuracy-and-cost.png", dpi=110)


if __name__ == "__main__":
    main()
