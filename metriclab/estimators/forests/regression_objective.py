"""The regression objective: each child's value is its parent's plus a step against the residuals."""

import numpy as np

from metriclab.estimators.forests.compiling import jitable, kernel
from metriclab.estimators.forests.criteria import Criterion, Gaussian, Residuals, Variance, clipped
from metriclab.estimators.forests.simd import WIDTH, aligned_zeros
from metriclab.estimators.forests.trees import Level
from metriclab.estimators.workers import Workers

# The forest's output is summed in fixed point, so that it does not depend on the number of threads.
_UNIT = 2.0**44


class RegressionObjective:
    """Keeps the nodes' values and the rows' residuals as the trees grow.

    `y` is outputs × rows, standardised, so the roots hold 0. Residuals are taken from the whole forest if
    `alternating`, and else from each tree's own node.
    """

    def __init__(
        self, y: np.ndarray, n_trees: int, clip: float, gaussian: bool, alternating: bool, workers: Workers
    ) -> None:
        self.y, self.clip, self.workers = y, clip, workers
        self.gaussian, self.alternating = gaussian, alternating
        self.unit = _UNIT / n_trees
        self.values = [np.zeros((n_trees, len(y)))]  # nodes × outputs for each level
        self.residuals = Residuals(y, self.values[0], clip)
        self.fitted = np.zeros((workers.count, *y.shape), np.int64)
        self.targets = np.empty((workers.count, *y.shape), np.float32)
        self.buffer = np.empty((workers.count, y.shape[1]))

    def criteria(self, level: Level) -> list[Criterion]:
        if self.alternating:
            per_row = self.y - self.fitted.sum(axis=0) / _UNIT
            self.residuals = Residuals(per_row, np.zeros_like(self.values[-1]), self.clip)
        else:
            self.residuals = Residuals(self.y, self.values[-1], self.clip)
        if not self.gaussian:
            return [Variance(self.residuals, targets) for targets in self.targets]
        shapes = (len(self.y), WIDTH), (len(self.y), len(self.y), WIDTH)
        return [
            Gaussian(self.residuals, targets, *(aligned_zeros(*shape) for shape in shapes))
            for targets in self.targets
        ]

    def advance(self, children: Level) -> None:
        values = np.repeat(self.values[-1][children.parents], 2, axis=0)

        def task(worker: int, first: int, stop: int) -> None:
            _take_steps(
                children,
                first,
                stop,
                self.residuals,
                self.unit,
                self.buffer[worker],
                values,
                self.fitted[worker],
            )

        self.workers.over_nodes(task, children.sizes)
        self.values.append(values)


@kernel
def _take_steps(
    level: Level,
    first: int,
    stop: int,
    residuals: Residuals,
    unit: float,
    buffer: np.ndarray,
    values: np.ndarray,
    fitted: np.ndarray,
) -> None:
    """The step is the median plus the mean clipped deviation from it, for all three losses."""
    for node in range(first, stop):
        rows = level.order[level.start[node] : level.end[node]]
        for output in range(len(fitted)):
            per_row, centre, total = residuals.per_row[output], 0.0, 0.0
            if residuals.clip < np.inf:  # without clipping, any centre gives the mean
                for i in range(len(rows)):
                    buffer[i] = per_row[rows[i]]
                centre = _median(buffer, len(rows))
            for i in range(len(rows)):
                total += clipped(per_row[rows[i]] - centre, residuals.clip)
            step = centre + total / len(rows) - residuals.per_node[level.parents[node // 2], output]
            values[node, output] += step
            change = np.int64(np.rint(step * unit))
            for i in range(len(rows)):
                fitted[output, rows[i]] += change


@jitable
def _median(values: np.ndarray, size: int) -> float:
    """Of `values[:size]`, which it reorders. Quickselect, since `np.median` allocates."""
    middle, low, high = size // 2, 0, size - 1
    while low < high:
        pivot, i, j = values[middle], low, high
        while i <= j:
            while values[i] < pivot:
                i += 1
            while values[j] > pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        if j < middle:
            low = i
        if middle < i:
            high = j
    if size % 2:
        return values[middle]
    below = values[0]
    for i in range(middle):
        below = values[i] if values[i] > below else below
    return (below + values[middle]) / 2
