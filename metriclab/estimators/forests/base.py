"""What the two forests share: input checks, growth, and everything that needs only the trees."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclab.errors import InputError
from metriclab.estimators.forests.coding import Coding
from metriclab.estimators.forests.growth import GrownForest, Objective, grow
from metriclab.estimators.forests.splitting import SplitSettings
from metriclab.estimators.validation import as_input_errors, draw_seed, training_data
from metriclab.estimators.workers import Workers
from metriclab.range_checks import is_whole, require_choice, require_count, require_positive, require_within

MAX_TREE_ROWS = 2**30  # nodes are numbered in 32 bits
_VALIDATION_OPTIONS: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.float64, np.float32],
    "ensure_all_finite": False,
}
_BLOCK_CELLS = 2**20  # of one worker's arrays while it encodes or predicts


def _dense_and_finite(X: Any) -> np.ndarray:
    X = X.toarray() if issparse(X) else X
    if not np.isfinite(X).all():
        row, column = np.argwhere(~np.isfinite(X))[0]
        value = "NaN" if np.isnan(X[row, column]) else X[row, column]
        raise InputError(
            f"X holds {value} in row {row}, column {column} (from 0). Fill it in or drop the row."
        )
    return X


def feature_count(max_features: Any, n_columns: int) -> int:
    """Resolve `max_features` to the number of features that a node draws."""
    if max_features is None:
        return n_columns
    if isinstance(max_features, str):
        root = math.sqrt(n_columns)
        counts = {"auto": min(max(root, n_columns / 8), 2 * root), "sqrt": root, "log2": math.log2(n_columns)}
        return max(1, round(counts[require_choice("max_features", max_features, counts)]))
    if is_whole(max_features):
        return min(require_count("max_features", max_features), n_columns)
    if require_positive("max_features", max_features) > 1:
        raise InputError(f"max_features is {max_features!r}, but a fraction of the columns is at most 1.0.")
    return max(1, round(max_features * n_columns))


class AlternatingForest(BaseEstimator):
    """The base of both forests: it checks the input, grows the trees and finds each row's leaves."""

    n_estimators: int
    max_depth: int | None
    alternating: bool
    max_features: int | float | str | None
    n_thresholds: int
    pair_share: float
    min_samples_split: int
    min_samples_leaf: int
    n_jobs: int | None
    random_state: int | np.random.RandomState | None

    def apply(self, X: ArrayLike, depth: int | None = None) -> np.ndarray:
        """Find the leaf that each row reaches in each tree.

        Args:
            X: The rows, of shape (n_samples, n_features), dense or sparse.
            depth: Cut the trees at this depth. The default of None uses them whole.

        Returns:
            Node ids, unique across the forest, of shape (n_samples, n_estimators).

        Raises:
            InputError: If `X` is not finite or has other features than in `fit`.
            NotFittedError: Before `fit`.
        """
        return self._map_leaves(self._validated(X), self._effective_depth(depth), np.transpose).astype(
            np.intp
        )

    def similarity(self, X: ArrayLike, Y: ArrayLike | None = None, depth: int | None = None) -> np.ndarray:
        """Compute the forest's proximity: the fraction of trees in which two rows reach the same leaf.

        Args:
            X: The rows, of shape (n_samples, n_features), dense or sparse.
            Y: The rows to compare with, of shape (n_others, n_features). The default of None means `X`.
            depth: Cut the trees at this depth. The default of None uses them whole.

        Returns:
            Values from 0 to 1, of shape (n_samples, n_others).

        Raises:
            InputError: If `X` or `Y` is not finite or has other features than in `fit`.
            NotFittedError: Before `fit`.
        """

        def membership(leaves: np.ndarray) -> csr_array:
            bounds = np.arange(0, leaves.size + 1, leaves.shape[1])
            entries = (np.ones(leaves.size, np.float32), leaves.ravel(), bounds)
            return csr_array(entries, shape=(len(leaves), len(self._trees.child)))

        rows = self._validated(X)
        others = membership(self.apply(X if Y is None else Y, depth)).T.tocsr()

        def shared(leaves: np.ndarray) -> np.ndarray:
            return np.divide((membership(leaves.T) @ others).toarray(), len(leaves), dtype=np.float64)

        return self._map_leaves(rows, self._effective_depth(depth), shared, others.shape[1])

    def staged_predict(self, X: ArrayLike) -> Iterator[np.ndarray]:
        """Predict with the trees cut at each depth in turn.

        Args:
            X: The rows, of shape (n_samples, n_features), dense or sparse.

        Returns:
            An iterator over the results of `predict` at depth 1, 2, … `depth_`.
        """
        return (self.predict(X, depth) for depth in self._stages())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_leaves")  # what the nodes predict, which `fit` sets last

    def _start_fit(self, X: ArrayLike, y: ArrayLike, multi_output: bool) -> tuple[np.ndarray, np.ndarray]:
        """Check the data, and the settings that must be right before memory is taken."""
        # Kernels check no bounds, so old trees must not outlive `n_features_in_` if this fit fails.
        self.__dict__.pop("_leaves", None)
        table, targets = training_data(self, X, y, multi_output=multi_output, **_VALIDATION_OPTIONS)
        if not isinstance(self.alternating, bool | np.bool_):
            raise InputError(f"alternating must be True or False, not {self.alternating!r}.")
        if require_count("n_estimators", self.n_estimators) * table.shape[0] > MAX_TREE_ROWS:
            raise InputError(
                f"{self.n_estimators:,} trees × {table.shape[0]:,} rows is past the limit of "
                f"{MAX_TREE_ROWS:,}. Lower n_estimators, or fit on a sample of the rows."
            )
        return _dense_and_finite(table), targets

    def _grow(self, X: np.ndarray, order: np.ndarray, objective: Objective, workers: Workers) -> GrownForest:
        """Grow on `X[order]`, and set the fitted attributes that both forests have."""
        settings = self._split_settings(X.shape[1])
        max_depth = len(X) if self.max_depth is None else require_count("max_depth", self.max_depth)
        seed = draw_seed(self.random_state)
        coding, codes = Coding.fit(X, workers), np.empty(X.shape, np.uint16)

        def encode(_: int, first: int, stop: int) -> None:
            codes[first:stop] = coding.encode(X[order[first:stop]])

        workers.over_range(encode, len(X), X.shape[1], longest=max(1, _BLOCK_CELLS // 8 // X.shape[1]))
        grown = grow(codes, objective, int(self.n_estimators), max_depth, settings, seed, workers)
        self._coding, self._trees, self.depth_ = coding, grown.trees, grown.trees.depth
        self.feature_importances_ = grown.gains / (grown.gains.sum() or 1)
        return grown

    def _split_settings(self, n_columns: int) -> SplitSettings:
        min_split = require_count("min_samples_split", self.min_samples_split, 2, MAX_TREE_ROWS)
        min_leaf = require_count("min_samples_leaf", self.min_samples_leaf, 1, MAX_TREE_ROWS)
        return SplitSettings(
            feature_count(self.max_features, n_columns),
            require_count("n_thresholds", self.n_thresholds, 1, 2**31 - 1),
            require_within("pair_share", self.pair_share, 0, 1),
            max(min_split, 2 * min_leaf),
            min_leaf,
        )

    def _validated(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        with as_input_errors():
            return _dense_and_finite(validate_data(self, X, reset=False, **_VALIDATION_OPTIONS))

    def _stages(self) -> range:
        check_is_fitted(self)
        return range(1, max(self.depth_, 1) + 1)

    def _effective_depth(self, depth: int | None) -> int:
        return self.depth_ if depth is None else min(require_count("depth", depth, 0), self.depth_)

    def _map_leaves(
        self, X: np.ndarray, depth: int, read: Callable[[np.ndarray], np.ndarray], width: int = 1
    ) -> np.ndarray:
        """Stack `read(trees × rows of leaves)` over blocks of rows. `read` takes `width` cells a row."""
        n_trees = self._trees.level_ends[0]
        empty = read(np.empty((n_trees, 0), np.uint32))
        result = np.empty((len(X), *empty.shape[1:]), empty.dtype)

        def task(_: int, first: int, stop: int) -> None:
            result[first:stop] = read(self._trees.descend(self._coding.encode(X[first:stop]), depth))

        with Workers(self.n_jobs) as workers:
            longest = max(1, _BLOCK_CELLS // max(width, n_trees, X.shape[1]))
            workers.over_range(task, len(X), n_trees, longest)
        return result
