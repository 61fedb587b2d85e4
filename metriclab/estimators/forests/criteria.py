"""What a split gains. Each criterion is one worker's view of the targets, with its scratch arrays.

`prepare(rows, node)` reads a node's targets and returns (whether a split can help, a summary).
`score(summary, values, thresholds)` returns (gain, rows sent left) for eight tests, where `values`
holds a row's eight codes after another's, and a row goes left if its code is at most the threshold.
"""

from typing import NamedTuple

import numpy as np

from metriclab.estimators.forests.compiling import inner
from metriclab.estimators.forests.lanes import WIDTH, Lanes, if_at_most, lane, load, log, splat, store

RIDGE = 0.01  # as a share of the node's mean variance
_ROUNDING = 1e-9  # a row at its leaf's median is left with a residual this small, which has no sign


class Entropy(NamedTuple):
    """Information gain, with class shares and child sizes weighted, times the node's weight.

    A node's rows are sorted by class, so each class is one run and no histogram is needed.
    """

    labels: np.ndarray
    weights: np.ndarray
    node_weights: np.ndarray
    run_ends: np.ndarray

    def prepare(self, rows: np.ndarray, node: int) -> tuple[bool, tuple[int, float]]:
        previous = self.labels[rows[0]]
        if previous == self.labels[rows[len(rows) - 1]]:
            return False, (0, 0.0)
        run, total = 0, 0.0
        for i in range(len(rows)):
            label, weight = self.labels[rows[i]], self.weights[rows[i]]
            run += label != previous
            previous = label
            self.run_ends[run] = i + 1
            self.node_weights[i] = weight
            total += weight
        return True, (run + 1, total)

    def score(self, summary: tuple[int, float], values: np.ndarray, thresholds: Lanes) -> tuple[Lanes, Lanes]:
        runs, total = summary
        scale = splat(1 / total)
        gain = count = all_left = all_right = splat(0.0)
        start = np.uint32(0)
        for run in range(runs):
            left = right = splat(0.0)
            for i in range(start, self.run_ends[run]):
                codes, weight = load(values, i * WIDTH), self.node_weights[i]
                left += if_at_most(codes, thresholds, weight, 0.0)
                right += if_at_most(codes, thresholds, 0.0, weight)
                count += if_at_most(codes, thresholds, 1.0, 0.0)
            start = self.run_ends[run]
            gain -= _mixing(left * scale, right * scale)
            all_left += left
            all_right += right
        return (gain + _mixing(all_left * scale, all_right * scale)) * total, count


@inner
def _mixing(left: Lanes, right: Lanes) -> Lanes:
    """The entropy of left against right, times their weight."""
    both = left + right
    return both * log(both) - left * log(left) - right * log(right)


class Residuals(NamedTuple):
    """A row's residual in a node is `of_rows[output, row] − of_nodes[node, output]`."""

    of_rows: np.ndarray
    of_nodes: np.ndarray
    clip: float  # Huber's δ; infinite for the squared loss, and 0 for the absolute loss


@inner
def clipped(residual: float, limit: float) -> float:
    residual = limit if residual > limit else residual
    return -limit if residual < -limit else residual


@inner
def pseudo_target(residual: float, clip: float) -> float:
    """The loss's negative gradient."""
    return clipped(residual, clip) if clip else float((residual > _ROUNDING) - (residual < -_ROUNDING))


@inner
def _centre_targets(residuals: Residuals, rows: np.ndarray, node: int, targets: np.ndarray) -> bool:
    """Fill `targets` with the node's centred pseudo-targets, and say whether its residuals differ."""
    differ = False
    for output in range(len(targets)):
        of_rows, total = residuals.of_rows[output], 0.0
        first, offset = of_rows[rows[0]], residuals.of_nodes[node, output]
        for i in range(len(rows)):
            residual = of_rows[rows[i]]
            differ |= residual != first
            target = pseudo_target(residual - offset, residuals.clip)
            targets[output, i] = target
            total += target
        mean = np.float32(total / len(rows))
        for i in range(len(rows)):
            targets[output, i] -= mean
    return differ


class Variance(NamedTuple):
    """The fall in the pseudo-targets' sum of squares, over all outputs."""

    residuals: Residuals
    targets: np.ndarray

    def prepare(self, rows: np.ndarray, node: int) -> tuple[bool, int]:
        return _centre_targets(self.residuals, rows, node, self.targets), len(rows)

    def score(self, size: int, values: np.ndarray, thresholds: Lanes) -> tuple[Lanes, Lanes]:
        squares = count = splat(0.0)
        for output in range(len(self.targets)):
            left = count = splat(0.0)
            for i in range(size):
                codes = load(values, i * WIDTH)
                left += if_at_most(codes, thresholds, self.targets[output, i], 0.0)
                count += if_at_most(codes, thresholds, 1.0, 0.0)
            squares += left * left
        return squares * size / (count * (size - count)), count


class Gaussian(NamedTuple):
    """The fall in ½ log det(covariance + ridge) of the pseudo-targets, each child counted by its size."""

    residuals: Residuals
    targets: np.ndarray
    means: np.ndarray  # outputs × lanes
    factor: np.ndarray  # outputs × outputs × lanes

    def prepare(self, rows: np.ndarray, node: int) -> tuple[bool, tuple[int, float, float]]:
        differ = _centre_targets(self.residuals, rows, node, self.targets)
        size, squares = len(rows), 0.0
        for output in range(len(self.targets)):
            for i in range(size):
                squares += self.targets[output, i] * self.targets[output, i]
        ridge = RIDGE * squares / (size * len(self.targets)) + 1e-30
        whole, _ = _entropy(self, size, ridge, self.means, splat(0.0), 1.0, 1.0)
        return differ, (size, ridge, lane(whole, 0))

    def score(
        self, summary: tuple[int, float, float], values: np.ndarray, thresholds: Lanes
    ) -> tuple[Lanes, Lanes]:
        size, ridge, whole = summary
        left, count = _entropy(self, size, ridge, values, thresholds, 1.0, 0.0)
        right, _ = _entropy(self, size, ridge, values, thresholds, 0.0, 1.0)
        return whole - left - right, count


@inner
def _entropy(
    work: Gaussian, size: int, ridge: float, values: np.ndarray, thresholds: Lanes, left: float, right: float
) -> tuple[Lanes, Lanes]:
    """(rows × entropy, rows) of the sides that are flagged 1, by an L·D·Lᵀ factorisation in each lane."""
    targets, outputs = work.targets, len(work.targets)
    stride = 0 if left == right else WIDTH  # the whole node needs no codes
    log_det = count = splat(0.0)
    for a in range(outputs):
        for b in range(a + 1):
            count = total = product = splat(0.0)
            for i in range(size):
                inside = if_at_most(load(values, i * stride), thresholds, left, right)
                count += inside
                total += inside * targets[a, i]
                product += inside * (targets[a, i] * targets[b, i])
            store(work.means, a * WIDTH, total / count)
            entry = (product - total * load(work.means, b * WIDTH)) / count
            for c in range(b):
                pair = load(work.factor, (a * outputs + c) * WIDTH) * load(
                    work.factor, (b * outputs + c) * WIDTH
                )
                entry -= pair / load(work.factor, (c * outputs + c) * WIDTH)
            if a == b:
                entry = if_at_most(entry, 0.0, ridge, entry + ridge)
                log_det += log(entry)
            store(work.factor, (a * outputs + b) * WIDTH, entry)
    return 0.5 * count * log_det, count


Criterion = Entropy | Variance | Gaussian
