"""Alternating Regression Forests (Schulter et al., ICCV 2013)."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_array

from metriclab.errors import InputError
from metriclab.estimators.forests.base import AlternatingForest
from metriclab.estimators.forests.stepping import Stepping
from metriclab.estimators.outliers import outlying_targets
from metriclab.estimators.validation import as_input_errors
from metriclab.estimators.workers import Workers
from metriclab.range_checks import require_choice, require_positive


class AlternatingRegressionForest(MultiOutputMixin, RegressorMixin, AlternatingForest):
    """A forest whose trees grow together, each depth fitted to what the forest so far has left over.

    Before each depth, the pseudo-target is the loss's negative gradient at r = y − F(x), on standardised y.
    Each open node takes the best of its random tests on the pseudo-targets, and a child's value is its
    parent's plus a step: the mean of its r (squared), their median (absolute), or the median plus the mean
    clipped deviation from it (Huber).

    Args:
        loss: "squared", "absolute" or "huber".
        alternating: False takes r from each tree alone, which gives a plain random forest.
        criterion: "variance", or "gaussian" for ½ log det of the pseudo-targets' covariance.
        huber_delta: Where the Huber loss turns linear, in standard deviations of y.

    The other arguments, `depth_` and `feature_importances_` are as in `AlternatingDecisionForest`.
    """

    def __init__(
        self,
        n_estimators: int = 100,
        max_depth: int | None = 15,
        loss: str = "squared",
        alternating: bool = True,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        criterion: str = "variance",
        huber_delta: float = 0.3,
        max_features: int | float | str | None = 0.6,
        n_thresholds: int = 2,
        pair_share: float = 0.3,
        min_samples_split: int = 10,
        min_samples_leaf: int = 1,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.loss = loss
        self.alternating = alternating
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.criterion = criterion
        self.huber_delta = huber_delta
        self.max_features = max_features
        self.n_thresholds = n_thresholds
        self.pair_share = pair_share
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """X is rows × features, and y holds a number for each row, or is rows × outputs."""
        delta = require_positive("huber_delta", self.huber_delta)
        clips = {"squared": np.inf, "absolute": 0.0, "huber": delta}
        clip = clips[require_choice("loss", self.loss, clips)]
        gaussian = require_choice("criterion", self.criterion, ("variance", "gaussian")) == "gaussian"
        table, targets = self._start_fit(X, y, multi_output=True)
        with as_input_errors():
            targets = check_array(targets, dtype=np.float64, ensure_2d=False, input_name="y")
        n_trees = int(self.n_estimators)
        standard, mean, spread = _standardise(self._within_reach(targets.reshape(len(targets), -1)))
        with Workers(self.n_jobs) as workers:
            stepping = Stepping(standard.T.copy(), n_trees, clip, gaussian, self.alternating, workers)
            self._grow(table, np.arange(len(targets)), stepping, workers)
        self._mean, self._spread, self.n_outputs_ = mean, spread, len(mean)
        self._leaves = np.concatenate(stepping.values).reshape(-1, *targets.shape[1:])
        return self

    def _within_reach(self, y: np.ndarray) -> np.ndarray:
        """Outliers would set the scale of y. A robust loss needs only their side, so they are clipped."""
        far = outlying_targets(y)
        if far.any() and self.loss == "squared":
            raise InputError(
                f"y is {y[far][0]:g} in row {np.argwhere(far)[0, 0]} (from 0), so far from the rest that it "
                'would rule the fit. Correct it, drop the row, or set loss="huber".'
            )
        return y.clip(y.min(axis=0, where=~far, initial=np.inf), y.max(axis=0, where=~far, initial=-np.inf))

    def predict(self, X: ArrayLike, depth: int | None = None) -> np.ndarray:
        """The mean over trees of the value of each row's leaf, or node at `depth`. Shaped like y."""

        def mean_value(leaves: np.ndarray) -> np.ndarray:
            # Unlike `sum`, this adds in the same order however many rows the block has.
            return np.cumsum(self._leaves[leaves], axis=0)[-1] / len(leaves)

        rows, width = self._rows(X), self._trees.level_ends[0] * self.n_outputs_
        return self._mean + self._spread * self._map_leaves(rows, self._cut(depth), mean_value, width)


def _standardise(y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(standardised y, mean, standard deviation), safe from overflow and underflow in the squares."""
    size = np.maximum(np.abs(y).max(axis=0), np.finfo(float).tiny)
    scaled = y / size
    mean, spread = scaled.mean(axis=0), scaled.std(axis=0)
    return (scaled - mean) / np.where(spread > 0, spread, 1), mean * size, spread * size
