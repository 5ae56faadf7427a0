"""Results go to standard output; progress, warnings and errors to standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tte_registry.evaluation.report.formats import printable

_SECONDS_BETWEEN_LINES = 30

stdout = Console(highlight=False, markup=False, emoji=False)
stderr = Console(highlight=False, markup=False, emoji=False, stderr=True)


def say(line: str, *, error: bool = False) -> None:
    """Print one line, in which a file's name can hold neither markup nor a terminal's codes."""
    (stderr if error else stdout).print(printable(line), soft_wrap=True)


@contextmanager
def progress(activity: str) -> Iterator[Callable[..., None]]:
    """Give `update(done, total, status)`. A terminal gets a bar, and a log an occasional line."""
    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=stderr,
        transient=True,
        refresh_per_second=4,
        disable=not stderr.is_terminal,
    )
    task = bar.add_task(activity, total=None)
    logged_at = time.monotonic()

    def update(done: int, total: int, status: str = activity) -> None:
        nonlocal logged_at
        bar.update(task, completed=done, total=total, description=status)
        if bar.disable and time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
            say(f"{done:,}/{total:,} {status}", error=True)
            logged_at = time.monotonic()

    with bar:
        yield update


class WarningHandler(logging.Handler):
    """Shows the library's warnings above the progress bar."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}", error=True)
