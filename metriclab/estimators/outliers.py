"""Values so far from the rest, such as a typo or a code for "missing", that they would rule a fit."""

import numpy as np

# A column with fewer cells off its median has no scale of its own.
_FEWEST = 10
# The rows that the columns' scales are measured on.
_SAMPLE = 4096
# An outlier is this many times further out than nine rows in ten, or than half of the rows.
_PAST_MOST, _PAST_HALF = 4, 100
# A heavy tail thins out by degrees, and outliers begin after a jump by this factor.
_PAST_TAIL = 1.5
# Beyond this many of a column's scales, a class would leave the others too few of float32's digits.
_FURTHEST_CLASS = 1000
# A few targets are outliers beyond a gap of the first factor, and up to a third of them beyond the second.
_GAP, _WIDE_GAP = 10, 1000


def outlying_rows(X: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Mark the rows whose furthest cell, on its column's scale, is far beyond that of the other rows.

    Rows are compared with each other, so heavy tails and rare flags are not outliers. Nor is a class that
    lies far out as a whole.
    """
    sample = X[np.random.default_rng(0).permutation(len(X))[:_SAMPLE]]
    centre = np.quantile(sample, 0.5, axis=0, method="lower")
    with np.errstate(over="ignore"):
        scales = _usual_sizes(np.abs(sample - centre))
        if not scales.any():
            return np.zeros(len(X), bool)
        distances = X - centre
        distances /= np.where(scales > 0, scales, scales.max())
    furthest = np.abs(distances, out=distances).max(axis=1)
    rising, fence = np.sort(furthest), _PAST_MOST * max(_usual_sizes(furthest[:, None])[0], 1)
    past_gap = rising[1:][(rising[1:] > fence) & (rising[1:] / _PAST_TAIL > rising[:-1])]
    far = furthest >= past_gap.min(initial=np.inf)
    for label in np.unique(classes[far]):
        own = classes == label
        usual = np.quantile(furthest[own], 0.5, method="lower")
        if own.sum() > 3 and usual < _FURTHEST_CLASS:
            far[own] &= furthest[own] > _PAST_MOST * usual
    return far


def _usual_sizes(distances: np.ndarray) -> np.ndarray:
    """For each column, a size that most of its cells other than 0 stay within, or 0 if they are too few."""
    counts = np.count_nonzero(distances, axis=0)
    falling, columns = np.sort(distances, axis=0)[::-1], np.arange(distances.shape[1])
    most, half = falling[(counts + 8) // 10, columns], falling[counts // 2, columns]
    enough = counts >= min(_FEWEST, max(len(distances) // 2, 3))
    return np.where(enough, np.minimum(most, half * (_PAST_HALF / _PAST_MOST)), 0)


def outlying_targets(y: np.ndarray) -> np.ndarray:
    """Mark the cells of a rows × outputs matrix that a wide gap parts from the rest of their column."""
    far = np.zeros(y.shape, bool)
    for column, values in enumerate(y.T / 2):
        distances = np.abs(values - np.quantile(values, 0.5, method="lower"))
        rising = np.sort(distances[distances > 0])
        beyond = np.arange(len(rising) - 1, 0, -1)
        gaps = rising[1:] / np.where(beyond <= max(5, len(y) // 100), _GAP, _WIDE_GAP) > rising[:-1]
        gaps &= len(rising) - beyond >= np.maximum(2 * beyond, _FEWEST)
        if gaps.any():
            far[:, column] = distances > rising[gaps.argmax()]
    return far
