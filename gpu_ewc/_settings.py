"""Checks of scalar settings."""

import math
import operator
from collections.abc import Collection
from typing import Any


def real(name: str, value: Any, high: float = math.inf) -> float:
    """Return `value` as a finite float in [0, high]."""
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} ({value!r}).")
    number = float(value)
    if not (0 <= number <= high and math.isfinite(number)):
        expected = "finite and at least 0" if high == math.inf else f"between 0 and {high:g}"
        raise ValueError(f"{name} must be {expected}, not {number}.")
    return number


def count(name: str, value: Any, low: int = 0) -> int:
    """Return `value` as an integer of at least `low`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__} ({value!r}).")
    number = operator.index(value)
    if number < low:
        raise ValueError(f"{name} must be at least {low}, not {number}.")
    return number


def flag(name: str, value: Any) -> bool:
    """Return `value`, which has to be a real boolean: the string "false" is true."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Return `value`, which has to be one of `options`."""
    if isinstance(value, str) and value in options:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
