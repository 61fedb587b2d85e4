"""What the two forests share: input checks, growth, and everything that needs only the trees."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclab.errors import InputError
from metriclab.estimators.forests.coding import Coding
from metriclab.estimators.forests.growth import Grown, Objective, grow
from metriclab.estimators.forests.settings import draw_seed, feature_count, is_whole, share, whole
from metriclab.estimators.forests.splitting import Rules
from metriclab.estimators.forests.workers import Workers, thread_count

MOST_TREE_ROWS = 2**30  # nodes are numbered in 32 bits
_TABLE: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.float64, np.float32],
    "ensure_all_finite": False,
}
_BLOCK_CELLS = 2**20  # of one worker's arrays while it encodes or predicts


@contextmanager
def as_input_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        way_out = ". Encode text as numbers first." if "convert string" in str(error) else ""
        raise InputError(f"{error}{way_out}") from error


def _dense_and_finite(X: Any) -> np.ndarray:
    X = X.toarray() if issparse(X) else X
    if not np.isfinite(X).all():
        row, column = np.argwhere(~np.isfinite(X))[0]
        value = "NaN" if np.isnan(X[row, column]) else X[row, column]
        raise InputError(
            f"X holds {value} in row {row}, column {column} (from 0). Fill it in or drop the row."
        )
    return X


class AlternatingForest(BaseEstimator):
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
        """Rows × trees: the id of each row's leaf, with the trees cut at `depth` if that is given.

        Ids are unique across the forest.
        """
        return self._map_leaves(self._rows(X), self._cut(depth), np.transpose).astype(np.intp)

    def similarity(self, X: ArrayLike, Y: ArrayLike | None = None, depth: int | None = None) -> np.ndarray:
        """Rows of X × rows of Y (or of X): the share of trees in which the two land in the same leaf."""

        def membership(leaves: np.ndarray) -> csr_array:
            bounds = np.arange(0, leaves.size + 1, leaves.shape[1])
            entries = (np.ones(leaves.size, np.float32), leaves.ravel(), bounds)
            return csr_array(entries, shape=(len(leaves), len(self._trees.child)))

        rows = self._rows(X)
        others = membership(self.apply(X if Y is None else Y, depth)).T.tocsr()

        def shared(leaves: np.ndarray) -> np.ndarray:
            return np.divide((membership(leaves.T) @ others).toarray(), len(leaves), dtype=np.float64)

        return self._map_leaves(rows, self._cut(depth), shared, others.shape[1])

    def staged_predict(self, X: ArrayLike) -> Iterator[np.ndarray]:
        """The predictions at depth 1, 2, … `depth_`."""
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
        if hasattr(y, "isna") and len(blanks := np.argwhere(y.isna())):  # pandas' NA trips scikit-learn
            raise InputError(f"y is blank or NaN in row {blanks[0, 0]} (from 0). Fill it in or drop the row.")
        with as_input_errors():
            table, targets = validate_data(self, X, y, multi_output=multi_output, **_TABLE)
        if not isinstance(self.alternating, bool | np.bool_):
            raise InputError(f"alternating is {self.alternating!r}, but must be True or False.")
        if whole("n_estimators", self.n_estimators, 1) * table.shape[0] > MOST_TREE_ROWS:
            raise InputError(
                f"{self.n_estimators:,} trees × {table.shape[0]:,} rows is past the limit of "
                f"{MOST_TREE_ROWS:,}. Lower n_estimators, or fit on a sample of the rows."
            )
        return _dense_and_finite(table), targets

    def _grow(self, X: np.ndarray, order: np.ndarray, objective: Objective, workers: Workers) -> Grown:
        """Grow on `X[order]`, and set the fitted attributes that both forests have."""
        min_leaf = whole("min_samples_leaf", self.min_samples_leaf, 1)
        rules = Rules(
            feature_count(self.max_features, X.shape[1]),
            whole("n_thresholds", self.n_thresholds, 1),
            share("pair_share", self.pair_share),
            max(whole("min_samples_split", self.min_samples_split, 2), 2 * min_leaf),
            min_leaf,
        )
        max_depth = len(X) if self.max_depth is None else whole("max_depth", self.max_depth, 1)
        seed = draw_seed(self.random_state)
        coding, codes = Coding.fit(X, workers), np.empty(X.shape, np.uint16)

        def encode(_: int, first: int, stop: int) -> None:
            codes[first:stop] = coding.encode(X[order[first:stop]])

        workers.over_range(encode, len(X), X.shape[1], longest=max(1, _BLOCK_CELLS // 8 // X.shape[1]))
        grown = grow(codes, objective, int(self.n_estimators), max_depth, rules, seed, workers)
        self._coding, self._trees, self.depth_ = coding, grown.trees, grown.trees.depth
        self.feature_importances_ = grown.gains / (grown.gains.sum() or 1)
        return grown

    def _workers(self) -> Workers:
        if self.n_jobs is not None and (not is_whole(self.n_jobs) or self.n_jobs == 0):
            raise InputError(f"n_jobs is {self.n_jobs!r}, but must be a number of threads, -1 or None.")
        return Workers(thread_count(self.n_jobs))

    def _rows(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        with as_input_errors():
            return _dense_and_finite(validate_data(self, X, reset=False, **_TABLE))

    def _stages(self) -> range:
        check_is_fitted(self)
        return range(1, max(self.depth_, 1) + 1)

    def _cut(self, depth: int | None) -> int:
        return self.depth_ if depth is None else min(whole("depth", depth, 0), self.depth_)

    def _map_leaves(
        self, X: np.ndarray, depth: int, read: Callable[[np.ndarray], np.ndarray], width: int = 1
    ) -> np.ndarray:
        """Stack `read(trees × rows of leaves)` over blocks of rows. `read` takes `width` cells a row."""
        n_trees = self._trees.level_ends[0]
        empty = read(np.empty((n_trees, 0), np.uint32))
        result = np.empty((len(X), *empty.shape[1:]), empty.dtype)

        def task(_: int, first: int, stop: int) -> None:
            result[first:stop] = read(self._trees.descend(self._coding.encode(X[first:stop]), depth))

        with self._workers() as workers:
            longest = max(1, _BLOCK_CELLS // max(width, n_trees, X.shape[1]))
            workers.over_range(task, len(X), n_trees, longest)
        return result
