"""The whitened coordinates that the solver works in, and the map that it starts from."""

import numpy as np
import scipy.linalg

from metriclab.estimators.workers import Workers

# Wider data is only standardised: whitening it takes time, and turns early steps towards its noise.
MAX_WHITENED_FEATURES = 128
# A column starts with at least this fraction of the widest one's weight, as a weight near zero is a saddle.
MIN_WEIGHT = 0.03


class Preconditioner:
    """Standardised float32 rows, whitened by the differences to the targets, to condition the cost well.

    A change of coordinates changes the path and not the optimum. Rounding to float32 also rounds away what a
    common scale factor left in the last bits, so scaled data takes the very same path.
    """

    def __init__(self, centred: np.ndarray, targets: np.ndarray, workers: Workers) -> None:
        std = centred.std(axis=0)
        widest = std.max() or 1.0
        # A column of nothing but rounding noise must not be blown up into a feature.
        self.std = np.where(std > 1e-12 * widest, std, widest)
        self.weights = np.maximum(self.std / widest, MIN_WEIGHT).astype(np.float32)
        self.standard = (centred / self.std).astype(np.float32)
        self.workers = workers
        self.rows, self.factor = self.standard, None
        if centred.shape[1] <= MAX_WHITENED_FEATURES:
            self.factor = np.linalg.cholesky(self._covariance(targets))
            self.rows = workers.product(self.standard, np.linalg.inv(self.factor).T).astype(np.float32)

    def _covariance(self, targets: np.ndarray) -> np.ndarray:
        rows = self.standard.astype(np.float64)
        # A little of the total covariance stands in along directions in which no target differs.
        covariance = 1e-3 * rows.T @ rows
        for column in targets.T:
            differences = rows[column >= 0] - rows[column[column >= 0]]
            covariance += differences.T @ differences / targets.shape[1]
        return covariance / len(rows) + 1e-7 * np.eye(len(covariance))

    def euclidean_map(self, n_components: int) -> np.ndarray:
        """The map that keeps Euclidean distances, on the leading principal axes if it has to be narrower."""
        if n_components == len(self.weights):
            mapping = np.diag(self.weights)
        else:
            mapping = self.weights[:, None] * self._principal_axes(self.standard * self.weights, n_components)
        return mapping if self.factor is None else (self.factor.T @ mapping).astype(np.float32)

    def _principal_axes(self, rows: np.ndarray, count: int) -> np.ndarray:
        if len(rows) < rows.shape[1]:
            return scipy.linalg.svd(rows, full_matrices=count > len(rows))[2][:count].T
        _, axes = scipy.linalg.eigh(self.workers.product(rows.T, rows), driver="evd")
        return np.ascontiguousarray(axes[:, ::-1][:, :count])

    def for_original_columns(self, mapping: np.ndarray) -> np.ndarray:
        if self.factor is not None:
            mapping = np.linalg.solve(self.factor.T, mapping)
        return mapping / self.std[:, None]
