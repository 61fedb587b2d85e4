"""Alternating Regression Forests (Schulter et al., ICCV 2013)."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_array

from metriclab.errors import InputError
from metriclab.estimators.forests.base import AlternatingForest
from metriclab.estimators.forests.regression_objective import RegressionObjective
from metriclab.estimators.outliers import outlying_targets
from metriclab.estimators.validation import as_input_errors
from metriclab.estimators.workers import Workers
from metriclab.range_checks import require_choice, require_positive


class AlternatingRegressionForest(MultiOutputMixin, RegressorMixin, AlternatingForest):
    """A forest regressor whose trees grow together, each depth fitted to the whole forest's residuals.

    Before each depth, the pseudo-target is the loss's negative gradient at r = y − F(x), on standardised y.
    Each open node takes the best of its random tests on the pseudo-targets, and a child's value is its
    parent's plus a step: the mean of its r (squared), their median (absolute), or the median plus the mean
    clipped deviation from it (Huber). See Schulter et al., ICCV 2013.

    Args:
        n_estimators: The number of trees. Each sees every row. Default: 100.
        max_depth: The most tests on the way to a leaf, or None for no limit. Default: 15.
        loss: "squared" (default), "absolute" or "huber". The last two resist outliers in y.
        alternating: False takes r from each tree alone, which gives a plain random forest. Default: True.
        n_jobs: Threads, as in scikit-learn, but the default of None is every core that OMP_NUM_THREADS
            allows. The model does not depend on it.
        random_state: A seed or a `RandomState`. The default of None gives another forest each time.
        criterion: "variance" (default), or "gaussian" for ½ log det of the pseudo-targets' covariance.
        huber_delta: Where the Huber loss turns linear, in standard deviations of y. Default: 0.3.
        max_features: Features drawn at a node: a count, a fraction, "sqrt", "log2", "auto", or None for all.
            "auto" is an eighth of the D features, but from √D to 2√D. Default: 0.6.
        n_thresholds: Random thresholds tried for each of those features. Default: 2.
        pair_share: The probability that a drawn feature is tested as its sum or difference with another.
            Default: 0.3.
        min_samples_split: Nodes with fewer rows become leaves. Default: 10.
        min_samples_leaf: The fewest rows that a test may send to either side. Default: 1.

    Attributes:
        depth_: The depth of the deepest tree.
        feature_importances_: Each feature's fraction of the gain of all splits, of shape (n_features,).
        n_features_in_: The number of features seen in `fit`.
        n_outputs_: The number of outputs seen in `fit`.

    Examples:
        >>> import numpy as np
        >>> from metriclab.estimators import AlternatingRegressionForest
        >>> X = np.linspace(0, 10, 200)[:, None]
        >>> forest = AlternatingRegressionForest(n_estimators=10, random_state=0).fit(X, 2 * X[:, 0])
        >>> forest.predict([[2], [7]]).round().tolist()
        [4.0, 14.0]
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
        """Grow the forest.

        Args:
            X: The rows, of shape (n_samples, n_features), dense or sparse.
            y: The targets, of shape (n_samples,) or (n_samples, n_outputs).

        Returns:
            The fitted forest.

        Raises:
            InputError: If a setting is out of range, a value is not finite, or the loss is squared and a
                target is an extreme outlier.
        """
        delta = require_positive("huber_delta", self.huber_delta)
        clips = {"squared": np.inf, "absolute": 0.0, "huber": delta}
        clip = clips[require_choice("loss", self.loss, clips)]
        gaussian = require_choice("criterion", self.criterion, ("variance", "gaussian")) == "gaussian"
        table, targets = self._start_fit(X, y, multi_output=True)
        with as_input_errors():
            targets = check_array(targets, dtype=np.float64, ensure_2d=False, input_name="y")
        n_trees = int(self.n_estimators)
        standard, mean, std = _standardise(self._clip_outliers(targets.reshape(len(targets), -1)))
        with Workers(self.n_jobs) as workers:
            objective = RegressionObjective(
                standard.T.copy(), n_trees, clip, gaussian, self.alternating, workers
            )
            self._grow(table, np.arange(len(targets)), objective, workers)
        self._mean, self._spread, self.n_outputs_ = mean, std, len(mean)
        self._leaves = np.concatenate(objective.values).reshape(-1, *targets.shape[1:])
        return self

    def _clip_outliers(self, y: np.ndarray) -> np.ndarray:
        """Outliers would set the scale of y. A robust loss needs only their side, so they are clipped."""
        outliers = outlying_targets(y)
        if outliers.any() and self.loss == "squared":
            raise InputError(
                f"y is {y[outliers][0]:g} in row {np.argwhere(outliers)[0, 0]} (from 0), so far from the "
                'rest that it would rule the fit. Correct it, drop the row, or set loss="huber".'
            )
        return y.clip(
            y.min(axis=0, where=~outliers, initial=np.inf), y.max(axis=0, where=~outliers, initial=-np.inf)
        )

    def predict(self, X: ArrayLike, depth: int | None = None) -> np.ndarray:
        """Predict the mean over trees of the value of each row's leaf.

        Args:
            X: The rows, of shape (n_samples, n_features), dense or sparse.
            depth: Cut the trees at this depth. The default of None uses them whole.

        Returns:
            Predictions of shape (n_samples,) or (n_samples, n_outputs), as `y` was in `fit`.

        Raises:
            InputError: If `X` is not finite or has other features than in `fit`.
            NotFittedError: Before `fit`.
        """

        def mean_value(leaves: np.ndarray) -> np.ndarray:
            # Unlike `sum`, this adds in the same order however many rows the block has.
            return np.cumsum(self._leaves[leaves], axis=0)[-1] / len(leaves)

        rows, width = self._validated(X), self._trees.level_ends[0] * self.n_outputs_
        return self._mean + self._spread * self._map_leaves(
            rows, self._effective_depth(depth), mean_value, width
        )


def _standardise(y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(standardised y, mean, standard deviation), safe from overflow and underflow in the squares."""
    size = np.maximum(np.abs(y).max(axis=0), np.finfo(float).tiny)
    scaled = y / size
    mean, std = scaled.mean(axis=0), scaled.std(axis=0)
    return (scaled - mean) / np.where(std > 0, std, 1), mean * size, std * size
