"""Quantises features to 16-bit codes, on a scale where uniform thresholds suit skewed features too."""

from dataclasses import dataclass

import numpy as np

from metriclab.estimators.forests.compiling import kernel
from metriclab.estimators.workers import Workers

_MAX_CODE = 65535
_KNOTS = 128
_RANK_WEIGHT = 0.5


@dataclass(frozen=True)
class Coding:
    """An increasing, piecewise linear map for each column: the mean of its rank and its min-max scale.

    Ranks keep an outlier from squeezing the other values together; the scale keeps gaps wide.
    """

    knots: np.ndarray  # columns × knots, halved so that no difference overflows
    heights: np.ndarray  # the code at each knot

    @classmethod
    def fit(cls, X: np.ndarray, workers: Workers) -> "Coding":
        knots, ranks = np.empty((2, X.shape[1], _KNOTS))
        steps = np.linspace(0, 1, _KNOTS)

        def place_knots(_: int, first: int, stop: int) -> None:
            for column in range(first, stop):
                distinct = np.unique(X[:, column])
                chosen = np.rint(steps * (len(distinct) - 1)).astype(int)
                knots[column], ranks[column] = distinct[chosen], chosen

        workers.over_range(place_knots, X.shape[1], cost=len(X))
        knots /= 2
        return cls(
            knots,
            _MAX_CODE * (_RANK_WEIGHT * _min_max_scaled(ranks) + (1 - _RANK_WEIGHT) * _min_max_scaled(knots)),
        )

    def encode(self, X: np.ndarray) -> np.ndarray:
        codes = np.empty(X.shape, np.uint16)
        _interpolate(np.array(X, np.float64, order="C"), self.knots, self.heights, codes)
        return codes


def _min_max_scaled(ascending: np.ndarray) -> np.ndarray:
    shifted = ascending - ascending[:, :1]
    return shifted / np.where(shifted[:, -1:] > 0, shifted[:, -1:], 1)


@kernel
def _interpolate(X: np.ndarray, knots: np.ndarray, heights: np.ndarray, codes: np.ndarray) -> None:
    """`np.interp` for every column, with a binary search that does not branch."""
    for column in range(X.shape[1]):
        at, height = knots[column], heights[column]
        for row in range(len(X)):
            x = X[row, column] / 2
            below, step = 0, _KNOTS // 2
            while step:
                below += step * (at[below + step] < x)
                step //= 2
            above = below + (below < _KNOTS - 1)
            part = (x - at[below]) / (at[above] - at[below]) if at[below] < x <= at[above] else 0.0
            codes[row, column] = height[below] + part * (height[above] - height[below]) + 0.5
