"""Runs every check on every small model that a method takes, and says how each went."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from tte_registry.hookspecs import PROJECT
from tte_registry.registry import MethodSpec, describe
from tte_registry.testing.checks import CHECKS, Broken, NotApplicable
from tte_registry.testing.models import ARCHITECTURES
from tte_registry.testing.trial import Trial, capture_refusal


@dataclass(frozen=True)
class Outcome:
    check: str
    status: Literal["passed", "FAILED", "skipped", "note"]
    detail: str = ""
    error: Exception | None = None

    @property
    def heading(self) -> str:
        return f"{self.check:<17}{self.status:<9}"

    def __str__(self) -> str:
        return (self.heading + self.detail).rstrip()


@dataclass(frozen=True)
class Report:
    method: str
    outcomes: list[Outcome]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "FAILED"]

    def __str__(self) -> str:
        return "\n".join(map(str, self.outcomes))


def check_method(method: MethodSpec, /, **options: Any) -> Report:
    """Raise an `AssertionError` that holds the report, unless the method passes every check.

    Args:
        method: As for `adapt`. An instance is copied, and stays as it is.
        options: For the method. One that takes `source=` is given some if you give none.
    """
    __tracebackhide__ = True
    report = run_checks(method, **options)
    if report.failures:
        raise AssertionError(f"{report.method} fails:\n{report}") from report.failures[0].error
    return report


def run_checks(method: MethodSpec, /, **options: Any) -> Report:
    """As `check_method`, but only a method that cannot even be made raises an error."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), quiet():
        name = Trial(method, options).hooks.name
        return Report(name, list(_outcomes(method, options)))


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back the library's warnings, which bad input that is given on purpose would raise."""
    logger = logging.getLogger(PROJECT)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _outcomes(method: MethodSpec, options: Mapping[str, Any]) -> Iterator[Outcome]:
    try:
        trials, notes = _choose_trials(method, options)
    except Exception as error:
        yield Outcome("first steps", "FAILED", _explain(error), error)
        return
    yield from notes
    for name, check in CHECKS.items():
        yield _outcome(name, check, trials)
    try:
        refusal = capture_refusal(method, options)
    except Exception as error:
        yield Outcome("CUDA graph", "FAILED", _explain(error), error)
    else:
        yield Outcome("CUDA graph", "note", f"no: {refusal}" if refusal else "can be captured")


def _choose_trials(
    method: MethodSpec, options: Mapping[str, Any]
) -> tuple[list[Trial], list[Outcome]]:
    """Leave out, with a note, a model that is of no use while another one is."""
    trials = [Trial(method, options, architecture) for architecture in ARCHITECTURES]
    left_out = {trial.architecture: trial.refusal for trial in trials if trial.refusal}
    if len(left_out) == len(trials):
        raise Broken(trials[0].refusal)
    trials = [trial.sharpened() for trial in trials if not trial.refusal]
    selecting = [trial for trial in trials if trial.selects] or trials
    for trial in trials:
        if trial not in selecting:
            left_out[trial.architecture] = "the method selected no row on it"
    notes = [Outcome("models", "note", f"not on the {a}: {why}") for a, why in left_out.items()]
    return selecting, notes


def _outcome(name: str, check: Callable[[Trial], str | None], trials: list[Trial]) -> Outcome:
    details, skips = [], []
    for trial in trials:
        try:
            if detail := check(trial):
                details.append(f"{trial.architecture}: {detail}")
        except NotApplicable as reason:
            skips.append(str(reason))
        except Exception as error:
            return Outcome(name, "FAILED", f"on the {trial.architecture}: {_explain(error)}", error)
    if len(skips) == len(trials):
        return Outcome(name, "skipped", skips[0])
    return Outcome(name, "passed", "; ".join(details))


def _explain(error: Exception) -> str:
    if isinstance(error, Broken):
        return str(error)
    hooks = [f for f in traceback.extract_tb(error.__traceback__) if f.name.startswith("tte_")]
    places = [f" (in {f.name}, {Path(f.filename).name}:{f.lineno})" for f in hooks]
    return describe(error) + "".join(places[-1:])
