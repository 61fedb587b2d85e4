"""The checks of data and seeds that all estimators share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from metriclab.errors import InputError


@contextmanager
def as_input_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        way_out = ". Encode text as numbers first." if "convert string" in str(error) else ""
        raise InputError(f"{error}{way_out}") from error


def training_data(estimator: BaseEstimator, X: Any, y: Any, **options: Any) -> tuple[Any, np.ndarray]:
    if hasattr(y, "isna") and len(blanks := np.argwhere(y.isna())):  # pandas' NA trips scikit-learn
        raise InputError(f"y is blank or NaN in row {blanks[0, 0]} (from 0). Fill it in or drop the row.")
    with as_input_errors():
        return validate_data(estimator, X, y, **options)


def number_classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them."""
    try:
        classes, labels = np.unique(y, return_inverse=True)
    except TypeError as error:
        raise InputError(
            "y mixes labels of several types, or has blanks. Give all as text or all as numbers."
        ) from error
    if any(isinstance(label, float) and not label.is_integer() for label in classes.tolist()):
        raise InputError(
            "Unknown label type: y is continuous, and this estimator needs classes. "
            "To predict numbers, use AlternatingRegressionForest."
        )
    return classes, labels


def draw_seed(random_state: Any) -> int:
    try:
        return int(check_random_state(random_state).randint(2**31 - 1))
    except ValueError as error:
        raise InputError(
            f"random_state must be None, a RandomState or a 32-bit seed, not {random_state!r}."
        ) from error
