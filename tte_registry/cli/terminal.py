"""Results go to standard output; progress, warnings and errors to standard error."""

import logging

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tte_registry.evaluation.report.formats import printable

stdout = Console(highlight=False, markup=False, emoji=False)
stderr = Console(highlight=False, markup=False, emoji=False, stderr=True)


def say(line: str, *, error: bool = False) -> None:
    """Print one line, in which a file's name can hold neither markup nor a terminal's codes."""
    (stderr if error else stdout).print(printable(line), soft_wrap=True)


def progress_bar() -> Progress:
    """A bar that leaves nothing behind, with its task's description after the count."""
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=stderr,
        transient=True,
        refresh_per_second=4,
        disable=not stderr.is_terminal,
    )


class WarningHandler(logging.Handler):
    """Shows the library's warnings above the progress bar."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}", error=True)
