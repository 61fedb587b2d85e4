"""Alternating Decision Forests (Schulter et al., CVPR 2013)."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin

from metriclab.estimators.forests.base import AlternatingForest
from metriclab.estimators.forests.shares import LeafCounts
from metriclab.estimators.forests.weighting import SLOPES, Weighting
from metriclab.estimators.validation import number_classes
from metriclab.estimators.workers import Workers
from metriclab.range_checks import require_choice, require_positive


class AlternatingDecisionForest(ClassifierMixin, AlternatingForest):
    """A forest whose trees grow together, each depth weighted towards the rows that it still gets wrong.

    Before each depth, a row's margin is p(y|x) − max over k ≠ y of p(k|x) under the forest so far, and its
    weight is |l′(margin_scale · margin)|. Each open node takes the best of its random tests by weighted
    information gain. Leaves keep unweighted class shares.

    Args:
        n_estimators: The number of trees. Each sees every row.
        max_depth: The most tests on the way to a leaf, or None for no limit.
        loss: l, one of "exponential", "logit", "hinge", "savage" and "tangent".
        alternating: False keeps the weights constant, which gives a plain random forest.
        margin_scale: Larger values make the weights more unequal.
        max_features: Features drawn at a node: a count, a share, "sqrt", "log2", or None for all.
            "auto" is an eighth of the D features, but from √D to 2√D.
        n_thresholds: Random thresholds tried for each of those features.
        pair_share: The chance that a drawn feature is tested as its sum or difference with another.
        min_samples_split: Nodes with fewer rows become leaves.
        min_samples_leaf: The fewest rows that a test may send to either side.
        n_jobs: Threads. None is every core, within OMP_NUM_THREADS. The model does not depend on it.
        random_state: The seed.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        depth_: The depth of the deepest tree.
        feature_importances_: Each feature's share of the gain of all splits.
    """

    def __init__(
        self,
        n_estimators: int = 100,
        max_depth: int | None = 25,
        loss: str = "tangent",
        alternating: bool = True,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        margin_scale: float = 3.0,
        max_features: int | float | str | None = "auto",
        n_thresholds: int = 3,
        pair_share: float = 0.3,
        min_samples_split: int = 3,
        min_samples_leaf: int = 1,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.loss = loss
        self.alternating = alternating
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.margin_scale = margin_scale
        self.max_features = max_features
        self.n_thresholds = n_thresholds
        self.pair_share = pair_share
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """X is rows × features, and y holds each row's label."""
        loss = require_choice("loss", self.loss, SLOPES)
        scale = require_positive("margin_scale", self.margin_scale)
        table, targets = self._start_fit(X, y, multi_output=False)
        classes, labels = number_classes(targets)
        order = np.argsort(labels, kind="stable")
        labels = labels[order].astype(np.uint32)
        with Workers(self.n_jobs) as workers:
            weighting = Weighting(
                labels, int(self.n_estimators), loss if self.alternating else None, scale, workers
            )
            grown = self._grow(table, order, weighting, workers)
        self.classes_, self._leaves = classes, LeafCounts.count(grown, labels)
        return self

    def predict_proba(self, X: ArrayLike, depth: int | None = None) -> np.ndarray:
        """Rows × classes: the mean over trees of the class shares in each row's leaf, or node at `depth`."""
        return self._map_probabilities(X, depth, lambda probabilities: probabilities)

    def predict(self, X: ArrayLike, depth: int | None = None) -> np.ndarray:
        """The most probable label of each row, with the trees cut at `depth` if that is given."""
        best = self._map_probabilities(X, depth, lambda probabilities: probabilities.argmax(axis=1))
        return self.classes_[best]

    def staged_predict_proba(self, X: ArrayLike) -> Iterator[np.ndarray]:
        """The probabilities at depth 1, 2, … `depth_`."""
        return (self.predict_proba(X, depth) for depth in self._stages())

    def _map_probabilities(
        self, X: ArrayLike, depth: int | None, read: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        rows, depth = self._rows(X), self._cut(depth)
        counts = self._leaves if depth == self.depth_ else self._leaves.merged(self._trees.ancestors(depth))
        return self._map_leaves(
            rows, depth, lambda leaves: read(counts.probabilities(leaves)), len(self.classes_)
        )
