"""Checks of constructor options. Each returns the value that it was given."""

import logging
import math
from typing import TypeVar

import tte_registry as tte

logger = logging.getLogger("tte_registry")

T = TypeVar("T")


def number(name: str, value: float, low: float = -math.inf, high: float = math.inf) -> float:
    tte.require_between(name, value, low, high)
    return value


def fraction(name: str, value: float) -> float:
    return number(name, value, 0, 1)


def positive(name: str, value: float) -> float:
    if not number(name, value, 0) > 0:
        raise tte.TTEError(f"{name} must be above 0, not {value!r}")
    return value


def count(name: str, value: int, least: int = 1) -> int:
    if not isinstance(value, int) or value < least:
        raise tte.TTEError(f"{name} must be a whole number, at least {least}, not {value!r}")
    return value


def flag(name: str, value: bool) -> bool:
    tte.require_choice(name, value, (True, False))
    return value


def margin(name: str, value: float) -> float:
    """The authors' code takes these in nats, so a value above 1 is likely to be a slip."""
    if number(name, value) > 1:
        logger.warning("%s is a fraction of ln K, and %s is above every entropy", name, value)
    return value


def probability_bound(name: str, value: float) -> float:
    if number(name, value) > 1:
        logger.warning("%s is a probability, and %s is above every one", name, value)
    return value


def function(name: str, value: T) -> T:
    if value is not None and not callable(value):
        raise tte.TTEError(f"{name} must be a function from images to images, not {value!r}")
    return value
