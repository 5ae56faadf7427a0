"""Tables for a terminal, Markdown, LaTeX and CSV. In each, a name is text and nothing more."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from tte_registry.evaluation.report.tables import Table
from tte_registry.evaluation.results import open_text, write_csv_rows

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
    rule = "|---" + "|--:" * len(table.columns) + "|"
    notes = escape(" ".join(table.notes))
    return "\n".join([f"### {escape(table.title)}", "", heading, rule, *body, "", notes, ""])


def latex(table: Table) -> str:
    """A float that needs the booktabs and adjustbox packages."""

    def escape(text: str) -> str:
        return printable(text).translate(str.maketrans(_LATEX))

    heading, *body = (" & ".join(map(escape, line)) + r" \\" for line in table.text())
    return "\n".join(
        [
            r"\begin{table*}\centering",
            rf"\caption{{{escape(' '.join([f'{table.title}.', *table.notes]))}}}",
            r"\begin{adjustbox}{max width=\textwidth}",
            rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}",
            *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}\end{adjustbox}\end{table*}",
            "",
        ]
    )


def write_csv(file: IO[str], tables: Sequence[Table]) -> None:
    """One line for each cell of each table."""
    write_csv_rows(
        file, [("table", "method", "domain", "top1", "std", "seeds", "published", "notes")]
    )
    for table in tables:
        notes = " ".join(table.notes)
        for row in table.rows:
            for name in table.columns:
                cell = row.cells[name]
                figures = cell.mean, cell.std, len(cell.values), cell.published
                write_csv_rows(file, [(table.title, row.label, name, *figures, notes)])


def write_tables(stem: Path, tables: Sequence[Table]) -> None:
    """Write `stem` with the suffixes .md, .tex and .csv."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix, render in ((".md", markdown), (".tex", latex)):
        with open_text(stem.with_suffix(suffix)) as file:
            file.write("\n".join(map(render, tables)))
    with open_text(stem.with_suffix(".csv")) as file:
        write_csv(file, tables)
