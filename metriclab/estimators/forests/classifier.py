"""Alternating Decision Forests (Schulter et al., CVPR 2013)."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin

from metriclab.estimators.forests.base import AlternatingForest
from metriclab.estimators.forests.classification_objective import LOSS_SLOPES, ClassificationObjective
from metriclab.estimators.forests.shares import LeafCounts
from metriclab.estimators.validation import number_classes
from metriclab.estimators.workers import Workers
from metriclab.range_checks import require_choice, require_positive


class AlternatingDecisionForest(ClassifierMixin, AlternatingForest):
    """A forest classifier whose trees grow together, each depth weighted towards the rows it gets wrong.

    Before each depth, a row's margin is p(y|x) − max over k ≠ y of p(k|x) under the forest so far, and its
    weight is |l′(margin_scale · margin)|. Each open node takes the best of its random tests by weighted
    information gain. Leaves keep unweighted class fractions (Schulter et al., CVPR 2013).

    Args:
        n_estimators: The number of trees. Each sees every row. Default: 100.
        max_depth: The most tests on the way to a leaf, or None for no limit. Default: 25.
        loss: l, one of "exponential", "logit", "hinge", "savage" and "tangent" (default).
        alternating: False keeps the weights constant, which gives a plain random forest. Default: True.
        n_jobs: Threads, as in scikit-learn, but the default of None is every core that OMP_NUM_THREADS
            allows. The model does not depend on it.
        random_state: A seed or a `RandomState`. The default of None gives another forest each time.
        margin_scale: Larger values make the weights more unequal. Default: 3.
        max_features: Features drawn at a node: a count, a fraction, "sqrt", "log2", "auto", or None for all.
            "auto" is an eighth of the D features, but from √D to 2√D. Default: "auto".
        n_thresholds: Random thresholds tried for each of those features. Default: 3.
        pair_share: The probability that a drawn feature is tested as its sum or difference with another.
            Default: 0.3.
        min_samples_split: Nodes with fewer rows become leaves. Default: 3.
        min_samples_leaf: The fewest rows that a test may send to either side. Default: 1.

    Attributes:
        depth_: The depth of the deepest tree.
        feature_importances_: Each feature's fraction of the gain of all splits, of shape (n_features,).
        n_features_in_: The number of features seen in `fit`.
        classes_: The sorted labels, in the order of `predict_proba`'s columns.

    Examples:
        >>> from metriclab.estimators import AlternatingDecisionForest
        >>> X, y = [[0], [1], [2], [10], [11], [12]], ["low"] * 3 + ["high"] * 3
        >>> forest = AlternatingDecisionForest(n_estimators=10, random_state=0).fit(X, y)
        >>> forest.predict([[1], [11]]).tolist()
        ['low', 'high']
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
        """Grow the forest.

        Args:
            X: The rows, of shape (n_samples, n_features), dense or sparse.
            y: Each row's label, as a whole number or text, of shape (n_samples,).

        Returns:
            The fitted forest.

        Raises:
            InputError: If a setting is out of range, `X` is not finite, or `y` is blank or continuous.
        """
        loss = require_choice("loss", self.loss, LOSS_SLOPES)
        scale = require_positive("margin_scale", self.margin_scale)
        table, targets = self._start_fit(X, y, multi_output=False)
        classes, labels = number_classes(targets)
        order = np.argsort(labels, kind="stable")
        labels = labels[order].astype(np.uint32)
        with Workers(self.n_jobs) as workers:
            objective = ClassificationObjective(
                labels, int(self.n_estimators), loss if self.alternating else None, scale, workers
            )
            grown = self._grow(table, order, objective, workers)
        self.classes_, self._leaves = classes, LeafCounts.count(grown, labels)
        return self

    def predict_proba(self, X: ArrayLike, depth: int | None = None) -> np.ndarray:
        """Predict class probabilities: the mean over trees of the class fractions in each row's leaf.

        Args:
            X: The rows, of shape (n_samples, n_features), dense or sparse.
            depth: Cut the trees at this depth. The default of None uses them whole.

        Returns:
            Probabilities of shape (n_samples, n_classes), in the order of `classes_`.

        Raises:
            InputError: If `X` is not finite or has other features than in `fit`.
            NotFittedError: Before `fit`.
        """
        return self._map_probabilities(X, depth, lambda probabilities: probabilities)

    def predict(self, X: ArrayLike, depth: int | None = None) -> np.ndarray:
        """Predict each row's most probable label.

        Args:
            X: The rows, of shape (n_samples, n_features), dense or sparse.
            depth: Cut the trees at this depth. The default of None uses them whole.

        Returns:
            Labels from `classes_`, of shape (n_samples,).

        Raises:
            InputError: If `X` is not finite or has other features than in `fit`.
            NotFittedError: Before `fit`.
        """
        best = self._map_probabilities(X, depth, lambda probabilities: probabilities.argmax(axis=1))
        return self.classes_[best]

    def staged_predict_proba(self, X: ArrayLike) -> Iterator[np.ndarray]:
        """Predict class probabilities with the trees cut at each depth in turn.

        Args:
            X: The rows, of shape (n_samples, n_features), dense or sparse.

        Returns:
            An iterator over the results of `predict_proba` at depth 1, 2, … `depth_`.
        """
        return (self.predict_proba(X, depth) for depth in self._stages())

    def _map_probabilities(
        self, X: ArrayLike, depth: int | None, read: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        rows, depth = self._validated(X), self._effective_depth(depth)
        counts = self._leaves if depth == self.depth_ else self._leaves.merged(self._trees.ancestors(depth))
        return self._map_leaves(
            rows, depth, lambda leaves: read(counts.probabilities(leaves)), len(self.classes_)
        )
