"""LMNN in scikit-learn's API."""

import sys
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclab.errors import InputError
from metriclab.estimators.lmnn.distance_sample import DistanceSample
from metriclab.estimators.lmnn.objective import Objective
from metriclab.estimators.lmnn.preconditioner import Preconditioner
from metriclab.estimators.lmnn.solver import Solver
from metriclab.estimators.lmnn.targets import find_targets
from metriclab.estimators.outliers import outlying_rows
from metriclab.estimators.validation import as_input_errors, draw_seed, number_classes, training_data
from metriclab.estimators.workers import Workers, blas
from metriclab.range_checks import require_count, require_within

_PRECISIONS = [np.float64, np.float32]


class LMNN(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Large-margin nearest neighbours (Weinberger and Saul, JMLR 2009): a linear map for k-NN.

    With d(i,j) = |L·x_i − L·x_j|², j over the targets of i (its nearest rows of the same class) and l over
    the rows of other classes, `fit` minimises

        (1 − μ) Σ d(i,j) + μ Σ max(0, 1 + d(i,j) − d(i,l)).

    Args:
        n_neighbors: Targets for each row. A class too small for that gives all its other rows. Default: 3.
        mu: μ, the weight of the push term, from 0 to 1. Default: 0.5.
        n_components: The output's dimensions. The default of None keeps the input's. A narrower map starts
            on the principal axes.
        max_iter: The most L-BFGS iterations in one pass. On wide data, fewer also means less overfitting.
            Default: 50.
        n_passes: Passes of multi-pass LMNN. Each further pass chooses the targets again under the learned
            metric, and goes on from it. Default: 1.
        random_state: A seed, a `RandomState` or None (default). It matters only where there are too many
            impostors to hold, and the solver samples them.
        tol: A pass ends once five iterations gain less than this fraction of the cost. Default: 1e-5.
        n_jobs: Threads, as in scikit-learn, but the default of None is every core that OMP_NUM_THREADS
            allows. The model does not depend on it.
        verbose: Print the cost to standard error after each full search for impostors. Default: False.

    Attributes:
        components_: L, of shape (n_components, n_features).
        cost_: The cost of `components_` over every impostor, for the targets in `targets_`.
        targets_: The last pass's targets as row numbers, of shape (n_samples, n_neighbors), with −1 where a
            class ran out.
        outliers_: The numbers of the rows that lie so far out that the fit, and `cost_`, left them out.
            They have no targets.
        n_iter_: Iterations over all passes.
        n_features_in_: The number of features seen in `fit`.

    Examples:
        Only the first feature tells the classes apart, so the map shrinks the second.

        >>> from metriclab.estimators import LMNN
        >>> X, y = [[0, 0], [0, 2], [1, 0], [1, 2]], [0, 0, 1, 1]
        >>> lmnn = LMNN(n_neighbors=1).fit(X, y)
        >>> first, second = lmnn.get_mahalanobis_matrix().diagonal()
        >>> bool(first > 100 * second), lmnn.transform(X).shape
        (True, (4, 2))
    """

    def __init__(
        self,
        n_neighbors: int = 3,
        mu: float = 0.5,
        n_components: int | None = None,
        max_iter: int = 50,
        n_passes: int = 1,
        random_state: int | np.random.RandomState | None = None,
        *,
        tol: float = 1e-5,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.mu = mu
        self.n_components = n_components
        self.max_iter = max_iter
        self.n_passes = n_passes
        self.random_state = random_state
        self.tol = tol
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn the map.

        Args:
            X: The rows, of shape (n_samples, n_features).
            y: Each row's label, as a whole number or text, of shape (n_samples,).

        Returns:
            The fitted estimator.

        Raises:
            InputError: If a setting is out of range, `X` is not finite, or `y` is continuous, has one class
                or has no class with two rows.
        """
        rows, labels = training_data(self, X, y, dtype=_PRECISIONS, ensure_min_samples=2)
        self._check_settings()
        classes = _class_numbers(labels)
        outliers = outlying_rows(rows, classes)
        sizes = np.bincount(classes[~outliers])
        outliers &= np.count_nonzero(sizes) > 1 and sizes.max() > 1  # or nothing is left to learn
        self.outliers_ = np.flatnonzero(outliers)
        order = np.argsort(classes, kind="stable")
        order = order[~outliers[order]]
        class_ends = np.searchsorted(classes[order], classes[order], side="right")

        centred = rows[order].astype(np.float64, copy=False)
        # Subtracting a row first makes a constant column exactly zero; the unit keeps squares in range.
        centred -= centred[0].copy()
        unit = np.abs(centred).max() or 1.0
        centred /= unit
        centred -= centred.mean(axis=0)

        # BLAS would add up in an order that depends on its number of threads.
        with blas().limit(limits=1), Workers(self.n_jobs) as workers:
            mapping, targets = self._run_passes(centred, class_ends, workers)
            objective = Objective(targets, class_ends, self.mu, workers)
            self.cost_ = objective.exact_cost(workers.product(centred, mapping))
        self.components_ = np.ascontiguousarray(mapping.T / unit)
        self.targets_ = np.full((len(rows), self.n_neighbors), -1)
        self.targets_[order, : targets.shape[1]] = np.where(targets >= 0, order[targets], -1)
        return self

    def _run_passes(
        self, centred: np.ndarray, class_ends: np.ndarray, workers: Workers
    ) -> tuple[np.ndarray, np.ndarray]:
        seed = draw_seed(self.random_state)
        targets = find_targets(centred, class_ends, self.n_neighbors, workers)
        objective = Objective(targets, class_ends, self.mu, workers)
        preconditioner = Preconditioner(centred, targets, workers)
        rows = preconditioner.rows
        mapping = preconditioner.euclidean_map(self.n_components or centred.shape[1])
        mapping *= DistanceSample(workers.product(rows, mapping), objective).best_scale()

        self.n_iter_ = 0
        for number in range(1, self.n_passes + 1):
            if number > 1:
                points = workers.product(rows, mapping).astype(np.float64)
                targets = find_targets(points, class_ends, self.n_neighbors, workers)
                objective = Objective(targets, class_ends, self.mu, workers)
            solver = Solver(rows, objective, seed, partial(self._report, number))
            mapping, iterations = solver.solve(mapping, self.max_iter, self.tol, warm=number > 1)
            self.n_iter_ += iterations
        return preconditioner.for_original_columns(mapping), targets

    def _report(self, number: int, iteration: int, cost: float, candidates: int) -> None:
        if self.verbose:
            print(
                f"pass {number}  iteration {iteration:>3}  cost {cost:.7g}  candidates {candidates:,}",
                file=sys.stderr,
            )

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Map rows to where their Euclidean distances are the learned ones.

        Args:
            X: The rows, of shape (n_samples, n_features).

        Returns:
            `X @ components_.T`, of shape (n_samples, n_components). It is float32 if `X` is.

        Raises:
            InputError: If `X` is not finite or has other features than in `fit`.
            NotFittedError: Before `fit`.
        """
        check_is_fitted(self)
        with as_input_errors():
            rows = validate_data(self, X, reset=False, dtype=_PRECISIONS)
        return rows @ self.components_.T.astype(rows.dtype, copy=False)

    def get_mahalanobis_matrix(self) -> np.ndarray:
        """Return the learned metric as a matrix.

        Returns:
            M = LᵀL, of shape (n_features, n_features), with d(i,j) = (x_i − x_j)ᵀ M (x_i − x_j).

        Raises:
            NotFittedError: Before `fit`.
        """
        check_is_fitted(self)
        return self.components_.T @ self.components_

    def _check_settings(self) -> None:
        require_count("n_neighbors", self.n_neighbors)
        require_within("mu", self.mu, 0, 1)
        require_count("max_iter", self.max_iter, 0)
        require_count("n_passes", self.n_passes)
        require_within("tol", self.tol)
        if self.n_components is not None:
            require_count("n_components", self.n_components, most=self.n_features_in_)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _class_numbers(labels: np.ndarray) -> np.ndarray:
    classes = number_classes(labels)[1]
    _, firsts, sizes = np.unique(classes, return_index=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError("LMNN needs at least 2 classes to push apart, and y has 1 class.")
    if sizes.max() < 2:
        raise InputError("LMNN needs a class with at least 2 rows, and every label in y occurs once.")
    return firsts[classes]  # Numbered by first row, so that the labels' names cannot change the model.
