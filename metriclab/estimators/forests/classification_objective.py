"""The classification objective: before each depth, weigh every row by the slope of its loss."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from metriclab.estimators.forests.criteria import Criterion, Entropy
from metriclab.estimators.forests.margins import MAX_DENSE_CLASSES, DenseMargins, SparseMargins
from metriclab.estimators.forests.trees import Level
from metriclab.estimators.workers import Workers

MIN_WEIGHT = 1e-3  # as a fraction of the mean weight

# |l′(v)|, up to a constant factor
LOSS_SLOPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exponential": lambda v: np.exp(v.min() - v),  # l = e^−v
    "logit": lambda v: expit(-v),  # l = log(1 + e^−v)
    "hinge": lambda v: (v < 1).astype(float),  # l = max(0, 1 − v)
    "savage": lambda v: expit(2 * v) * expit(-2 * v) ** 2,  # l = 1 / (1 + e^2v)²
    "tangent": lambda v: np.abs(2 * np.arctan(v) - 1) / (1 + v * v),  # l = (2 atan v − 1)²
}


def row_weights(loss: str, scaled_margins: np.ndarray) -> np.ndarray:
    """|l′(v)|, raised to at least `MIN_WEIGHT` of its mean, and normalised to sum to 1."""
    slopes = LOSS_SLOPES[loss](scaled_margins)
    weights = np.maximum(slopes / (slopes.mean() or 1), MIN_WEIGHT)
    return weights / weights.sum()


class ClassificationObjective:
    """Keeps the rows' weights as the trees grow.

    `labels` are class numbers in ascending order. With `loss=None` the weights stay at 1/N.
    """

    def __init__(
        self, labels: np.ndarray, n_trees: int, loss: str | None, scale: float, workers: Workers
    ) -> None:
        self.loss, self.scale = loss, scale
        self.weights = np.full(len(labels), 1 / len(labels), np.float32)
        self.for_workers: list[Criterion] = [
            Entropy(labels, self.weights, np.empty_like(self.weights), np.empty_like(labels))
            for _ in range(workers.count)
        ]
        if loss:
            self.forest = (DenseMargins if labels[-1] < MAX_DENSE_CLASSES else SparseMargins)(
                labels, n_trees, workers
            )

    def criteria(self, level: Level) -> list[Criterion]:
        if self.loss:
            self.weights[:] = row_weights(self.loss, self.scale * self.forest.margins())
        return self.for_workers

    def advance(self, children: Level) -> None:
        if self.loss:
            self.forest.advance(children)
