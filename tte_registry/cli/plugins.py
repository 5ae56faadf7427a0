"""`tte-registry methods`, `check` and `new-plugin`."""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from tte_registry.cli.options import assignment, assignments, option
from tte_registry.cli.scaffold import write_plugin
from tte_registry.cli.terminal import say, stdout
from tte_registry.errors import TTEError
from tte_registry.evaluation.report.formats import printable

if TYPE_CHECKING:
    from tte_registry.registry import Entry

WIDEST_LINE = 100
LABEL_WIDTH = 11


def methods() -> None:
    """List the installed methods, and any plugin that failed to load."""
    from tte_registry import registry
    from tte_registry.testing.report import quiet

    problems = []
    with quiet():
        found = registry.installed()
        for name in found.names():
            try:
                found.find(name)
            except TTEError as clash:
                problems.append(str(clash))
            else:
                _show_method(name, found.entries[name][0])
    problems += map(str, found.failures)
    for problem in problems:
        _wrapped("problem: ", problem)
    for plugin in found.switched_off:
        _wrapped("switched off: ", f"{plugin}, by {registry.DISABLE_VARIABLE}")


def check(
    name: Annotated[str, Argument(help='A method, or several joined by "+".')],
    options: Annotated[list[str] | None, assignment("--option", "For the method.", None)] = None,
) -> None:
    """Test a method on two tiny models. Downloads nothing."""
    given = assignments(options)

    from tte_registry.testing import run_checks

    report = run_checks(name, **given)
    for outcome in report.outcomes:
        _wrapped(outcome.heading, outcome.detail)
    if report.failures:
        raise TTEError(f"{name} fails: {', '.join(outcome.check for outcome in report.failures)}")
    say(f"{name} passes.")


def new_plugin(
    name: Annotated[str, Argument(help="The method's name, such as sharp-tent.")],
    out: Annotated[Path | None, option("The new folder. Default: NAME.", metavar="DIR")] = None,
) -> None:
    """Write a package that holds one new method, with its test."""
    folder = out or Path(name)
    module = write_plugin(name, folder)
    say(f"Wrote {folder}; the method is in {module}. In that folder, run:")
    say("  python -m pip install -e .")
    say(f"  tte-registry check {name}")


def _show_method(name: str, entry: "Entry") -> None:
    from tte_registry.registry import describe

    _wrapped("", f"{name} (from {entry.plugin.distribution})")
    try:
        for label, text in _facts(name, entry):
            if text:
                _wrapped(f"  {label}".ljust(LABEL_WIDTH) if label else "  ", text)
    except (Exception, SystemExit) as error:
        _wrapped("  broken".ljust(LABEL_WIDTH), describe(error))
    say("")


def _facts(name: str, entry: "Entry") -> Iterator[tuple[str, str]]:
    """The cheap ones come first, so that they show even if the method cannot run."""
    from tte_registry.registry import REQUIRED, method_options
    from tte_registry.testing.trial import Trial, capture_refusal

    yield "", inspect.cleandoc(entry.method.__doc__ or "").partition("\n\n")[0]
    yield "paper", str(entry.method.citation)
    options = method_options(name)
    shown = (
        key if value is REQUIRED else f"{key}={_short(value)}" for key, value in options.items()
    )
    yield "options", ", ".join(shown)
    if needed := [key for key, value in options.items() if value is REQUIRED and key != "source"]:
        yield "TTE", f"unknown without {', '.join(needed)}; see `tte-registry check`"
        return
    yield "TTE", _verdict(Trial(name, {}).hooks.ensemble_refusal())
    yield "graph", _verdict(capture_refusal(name, {}))


def _short(value: object) -> str:
    return repr(float(f"{value:.4g}") if isinstance(value, float) else value)


def _verdict(refusal: str | None) -> str:
    return "yes" if refusal is None else f"no: {refusal}"


def _wrapped(heading: str, text: str) -> None:
    lines = textwrap.wrap(
        printable(" ".join(text.split())),
        max(min(stdout.width, WIDEST_LINE), 2 * len(heading)),
        initial_indent=heading,
        subsequent_indent=" " * len(heading),
        break_on_hyphens=False,
    )
    for line in lines or [heading.rstrip()]:
        say(line)
