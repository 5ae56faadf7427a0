"""For a method's author: `check_method("mine")` tests that it keeps the engine's promises."""

from tte_registry.testing.report import Outcome, Report, check_method, run_checks

__all__ = ["Outcome", "Report", "check_method", "run_checks"]
