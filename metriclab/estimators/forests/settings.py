"""Range checks for the forests' settings. As scikit-learn requires, they run in `fit`."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from sklearn.utils import check_random_state

from metriclab.errors import InputError, unknown


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole(name: str, value: Any, least: int) -> int:
    if not is_whole(value) or not least <= value < 2**31:
        raise InputError(f"{name} is {value!r}, but must be a whole number from {least} to {2**31 - 1}.")
    return int(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}, but must be a finite number above 0.")
    return float(value)


def share(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} is {value!r}, but must be a share from 0 to 1.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise unknown(name, value, choices)
    return value


def draw_seed(random_state: Any) -> int:
    try:
        return int(check_random_state(random_state).randint(2**31 - 1))
    except ValueError as error:
        raise InputError(
            f"random_state is {random_state!r}, but must be None, a RandomState or a 32-bit seed."
        ) from error


def feature_count(max_features: Any, n_columns: int) -> int:
    """How many features a node draws."""
    if max_features is None:
        return n_columns
    if isinstance(max_features, str):
        root = math.sqrt(n_columns)
        rules = {"auto": min(max(root, n_columns / 8), 2 * root), "sqrt": root, "log2": math.log2(n_columns)}
        return max(1, round(rules[one_of("max_features", max_features, rules)]))
    if is_whole(max_features):
        return min(whole("max_features", max_features, 1), n_columns)
    if positive("max_features", max_features) > 1:
        raise InputError(f"max_features is {max_features!r}, but a share of the columns is at most 1.0.")
    return max(1, round(max_features * n_columns))
