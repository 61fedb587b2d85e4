"""Range checks for the settings of losses and miners."""

import math
from numbers import Integral, Real

from metriclab.errors import InputError


def within(name: str, value: float, low: float = 0, high: float = math.inf) -> float:
    """Return `value` if it is a finite number from `low` to `high`."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= value <= high):
        wanted = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a finite number {wanted}, not {value!r}.")
    return float(value)


def above_zero(name: str, value: float) -> float:
    """Return `value` if it is a finite number above 0."""
    if not (isinstance(value, Real) and 0 < value < math.inf):
        raise InputError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def whole(name: str, value: int) -> int:
    """Return `value` if it is a whole number of at least 1."""
    if not (isinstance(value, Integral) and value >= 1):
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)
