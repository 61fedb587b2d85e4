"""Values so far from the rest, such as a typo or a code for "missing", that they would dominate a fit."""

import numpy as np

# A column with fewer cells off its median has no scale of its own.
_MIN_VALUES = 10
# The rows that the columns' scales are measured on.
_SAMPLE_ROWS = 4096
# An outlier is this many times further out than nine rows in ten, or than half of the rows.
_TIMES_90TH, _TIMES_MEDIAN = 4, 100
# A heavy tail thins out by degrees, and outliers begin after a jump by this factor.
_TAIL_JUMP = 1.5
# Beyond this many of a column's scales, a class would leave the others too few of float32's digits.
_MAX_CLASS_DISTANCE = 1000
# A few targets are outliers beyond a gap of the first factor, and up to a third of them beyond the second.
_GAP, _WIDE_GAP = 10, 1000


def outlying_rows(X: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Mark the rows whose furthest cell, on its column's scale, is far beyond that of the other rows.

    Rows are compared with each other, so heavy tails and rare flags are not outliers. Nor is a class that
    lies far out as a whole.
    """
    sample = X[np.random.default_rng(0).permutation(len(X))[:_SAMPLE_ROWS]]
    centre = np.quantile(sample, 0.5, axis=0, method="lower")
    with np.errstate(over="ignore"):
        scales = _robust_scales(np.abs(sample - centre))
        if not scales.any():
            return np.zeros(len(X), bool)
        distances = X - centre
        distances /= np.where(scales > 0, scales, scales.max())
    furthest = np.abs(distances, out=distances).max(axis=1)
    ascending, fence = np.sort(furthest), _TIMES_90TH * max(_robust_scales(furthest[:, None])[0], 1)
    past_gap = ascending[1:][(ascending[1:] > fence) & (ascending[1:] / _TAIL_JUMP > ascending[:-1])]
    outliers = furthest >= past_gap.min(initial=np.inf)
    for label in np.unique(classes[outliers]):
        own = classes == label
        median = np.quantile(furthest[own], 0.5, method="lower")
        if own.sum() > 3 and median < _MAX_CLASS_DISTANCE:
            outliers[own] &= furthest[own] > _TIMES_90TH * median
    return outliers


def _robust_scales(distances: np.ndarray) -> np.ndarray:
    """For each column, a size that most of its cells other than 0 stay within, or 0 if they are too few."""
    counts = np.count_nonzero(distances, axis=0)
    descending, columns = np.sort(distances, axis=0)[::-1], np.arange(distances.shape[1])
    ninetieth, median = descending[(counts + 8) // 10, columns], descending[counts // 2, columns]
    enough = counts >= min(_MIN_VALUES, max(len(distances) // 2, 3))
    return np.where(enough, np.minimum(ninetieth, median * (_TIMES_MEDIAN / _TIMES_90TH)), 0)


def outlying_targets(y: np.ndarray) -> np.ndarray:
    """Mark the cells of a rows × outputs matrix that a wide gap separates from the rest of their column."""
    outliers = np.zeros(y.shape, bool)
    for column, values in enumerate(y.T / 2):
        distances = np.abs(values - np.quantile(values, 0.5, method="lower"))
        ascending = np.sort(distances[distances > 0])
        beyond = np.arange(len(ascending) - 1, 0, -1)
        gaps = ascending[1:] / np.where(beyond <= max(5, len(y) // 100), _GAP, _WIDE_GAP) > ascending[:-1]
        gaps &= len(ascending) - beyond >= np.maximum(2 * beyond, _MIN_VALUES)
        if gaps.any():
            outliers[:, column] = distances > ascending[gaps.argmax()]
    return outliers
