"""Range checks for settings. Each returns the value that it has accepted, or raises InputError."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from metriclab.errors import InputError, unknown


def require_within(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    if not (is_number(value) and low <= value <= high):
        wanted = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a finite number {wanted}, not {value!r}.")
    return float(value)


def require_positive(name: str, value: Any) -> float:
    if not (is_number(value) and value > 0):
        raise InputError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def require_count(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    if not (is_whole(value) and value >= least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise InputError(f"{name} must be at most {most:,}, not {value!r}.")
    return int(value)


def require_choice(kind: str, value: Any, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise unknown(kind, value, choices)
    return value


def is_number(value: Any) -> bool:
    """Finite, and not a truth value."""
    return isinstance(value, Real) and not isinstance(value, bool) and -math.inf < float(value) < math.inf


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
