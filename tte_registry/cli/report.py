"""`tte-registry report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tte_registry.cli.options import option
from tte_registry.cli.terminal import say, stdout
from tte_registry.evaluation.report.collect import collect
from tte_registry.evaluation.report.formats import print_table, write_tables


def report(
    folder: Annotated[Path, Argument(help="The results of a run, a sweep, or several.")],
    out: Annotated[Path | None, option("Where to write. Default: FOLDER.", metavar="DIR")] = None,
) -> None:
    """Print results as tables, and write them as Markdown, CSV, LaTeX and a page of plots."""
    found = collect(folder)
    for table in found.tables:
        print_table(stdout, table)
    for name in found.missing:
        say(f"warning: no result for {name}", error=True)

    from tte_registry.evaluation.report.page import write_page

    stem = (out or folder) / "report"
    write_tables(stem, found.tables)
    write_page(stem.with_suffix(".html"), found, title=folder.resolve().name)
    say(f"Wrote {stem}.html, .md, .csv and .tex")
