"""Tables for a terminal, Markdown, LaTeX and CSV. In each, a name is text and nothing more."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from tte_registry.evaluation.report.tables import OTHER_METRICS, Cell, Entry, Table
from tte_registry.evaluation.spreadsheets import csv_text

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # In braces, so that neither is read as an argument of the \\ before it.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "–": "--",
    "…": r"\dots{}",
    "†": r"$^\dagger$",
}


def printable(text: str) -> str:
    """One line, with control characters and undecodable bytes spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(console: Console, table: Table) -> None:
    console.print(Text(printable(table.title), "bold"))
    lines = [[printable(cell) for cell in line] for line in table.text()]
    for shown in _column_groups(lines, console.width):
        heading, *body = ([Text(line[index]) for index in shown] for line in lines)
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(heading):
            grid.add_column(name, justify="right" if index else "left", overflow="fold")
        for cells in body:
            grid.add_row(*cells)
        console.print(grid, "")
    console.print(Text(printable(" ".join(table.notes)), "dim"), "\n")


def _column_groups(lines: list[list[str]], width: int) -> Iterator[list[int]]:
    """Break a wide table into blocks that fit, each beginning with the rows' labels."""
    widths = [max(map(len, column)) + 3 for column in zip(*lines, strict=True)]
    group = [0]
    for index in range(1, len(widths)):
        if len(group) > 1 and sum(widths[i] for i in [*group, index]) > width:
            yield group
            group = [0]
        group.append(index)
    yield group


def markdown(table: Table) -> str:
    def escape(text: str) -> str:
        # An underscore between letters is never emphasis, and is easier to read bare.
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    heading, *body = (f"| {' | '.join(map(escape, line))} |" for line in table.text())
    rule = "|---" + "|--:" * (len(table.heading()) - 1) + "|"
    notes = escape(" ".join(table.notes))
    return "\n".join([f"### {escape(table.title)}", "", heading, rule, *body, "", notes, ""])


def latex(table: Table, label: str) -> str:
    """A float that needs the booktabs and graphicx packages."""

    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", printable(text)).translate(str.maketrans(_LATEX))

    def entry(shown: Entry) -> str:
        mean, *rest = map(escape, shown.parts)
        small = [rf"\,{{\scriptsize{part.replace(' ', '')}}}" for part in rest]
        return "".join([rf"\textbf{{{mean}}}" if shown.best else mean, *small])

    lines = [[escape(name), *map(entry, entries)] for name, entries in table.body()]
    heading, *body = (" & ".join(line) + r" \\" for line in [map(escape, table.heading()), *lines])
    return "\n".join(
        [
            r"\begin{table*}\centering",
            rf"\caption{{{escape(' '.join([f'{table.title}.', *table.notes]))}}}",
            rf"\label{{{label}}}\smallskip",
            r"\setlength{\tabcolsep}{3pt}",
            r"\resizebox{\ifdim\width>\textwidth\textwidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.heading()) - 1)}}}",
            *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table*}",
            "",
        ]
    )


def _latex_labels(tables: Sequence[Table]) -> Iterator[str]:
    """From the titles, so that a paper's references outlive a new report."""
    taken = set()
    for table in tables:
        label = stem = "tab:" + "-".join(re.findall("[a-z0-9]+", table.title.lower()))
        for number in itertools.count(2):
            if label not in taken:
                break
            label = f"{stem}-{number}"
        taken.add(label)
        yield label


def _csv_rows(tables: Sequence[Table]) -> Iterator[Sequence[object]]:
    """One line for each cell of each table."""
    first = ("table", "method", "domain", "top1", "std", "seeds", "published", "notes")
    others = [name for metric in OTHER_METRICS for name in (metric, f"{metric}_std")]
    yield *first, *others, "unmoved", "batch_norm"
    for table in tables:
        for row, name in itertools.product(table.rows, table.columns):
            cell = row.cells[name]
            cells = [row.others.get(metric, {}).get(name, Cell()) for metric in OTHER_METRICS]
            yield (
                *(table.title, row.label, name),
                *(cell.mean, cell.std, len(cell.values), cell.published, " ".join(table.notes)),
                *(figure for other in cells for figure in (other.mean, other.std)),
                *(row.unmoved, row.batch_norm),
            )


def table_files(stem: Path, tables: Sequence[Table]) -> dict[Path, str]:
    """The contents for `stem` with the suffixes .md, .tex and .csv."""
    return {
        stem.with_suffix(".md"): "\n".join(map(markdown, tables)),
        stem.with_suffix(".tex"): "\n".join(map(latex, tables, _latex_labels(tables))),
        stem.with_suffix(".csv"): csv_text(_csv_rows(tables)),
    }
