"""Split criteria: information gain, variance reduction and Gaussian entropy.

Each criterion is one worker's view of the targets, with its scratch arrays.

`prepare(rows, node)` reads a node's targets and returns (whether a split can help, a summary).
`score(summary, values, thresholds)` returns (gain, rows sent left) for eight tests, where `values`
holds a row's eight codes after another's, and a row goes left if its code is at most the threshold.
"""

from typing import NamedTuple

import numpy as np

from metriclab.estimators.forests.compiling import jitable
from metriclab.estimators.forests.simd import (
    WIDTH,
    Float32x8,
    extract_lane,
    load,
    log,
    splat,
    store,
    where_le,
)

RIDGE = 0.01  # as a fraction of the node's mean variance
_ROUNDING = 1e-9  # a row at its leaf's median is left with a residual this small, which has no sign


class Entropy(NamedTuple):
    """Information gain, with class fractions and child sizes weighted, times the node's weight.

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

    def score(
        self, summary: tuple[int, float], values: np.ndarray, thresholds: Float32x8
    ) -> tuple[Float32x8, Float32x8]:
        runs, total = summary
        scale = splat(1 / total)
        gain = count = all_left = all_right = splat(0.0)
        start = np.uint32(0)
        for run in range(runs):
            left = right = splat(0.0)
            for i in range(start, self.run_ends[run]):
                codes, weight = load(values, i * WIDTH), self.node_weights[i]
                left += where_le(codes, thresholds, weight, 0.0)
                right += where_le(codes, thresholds, 0.0, weight)
                count += where_le(codes, thresholds, 1.0, 0.0)
            start = self.run_ends[run]
            gain -= _split_entropy(left * scale, right * scale)
            all_left += left
            all_right += right
        return (gain + _split_entropy(all_left * scale, all_right * scale)) * total, count


@jitable
def _split_entropy(left: Float32x8, right: Float32x8) -> Float32x8:
    """The entropy of left against right, times their weight."""
    both = left + right
    return both * log(both) - left * log(left) - right * log(right)


class Residuals(NamedTuple):
    """A row's residual in a node is `per_row[output, row] − per_node[node, output]`."""

    per_row: np.ndarray
    per_node: np.ndarray
    clip: float  # Huber's δ; infinite for the squared loss, and 0 for the absolute loss


@jitable
def clipped(residual: float, limit: float) -> float:
    residual = limit if residual > limit else residual
    return -limit if residual < -limit else residual


@jitable
def pseudo_target(residual: float, clip: float) -> float:
    """The loss's negative gradient."""
    return clipped(residual, clip) if clip else float((residual > _ROUNDING) - (residual < -_ROUNDING))


@jitable
def _centre_targets(residuals: Residuals, rows: np.ndarray, node: int, targets: np.ndarray) -> bool:
    """Fill `targets` with the node's centred pseudo-targets, and say whether its residuals differ."""
    differ = False
    for output in range(len(targets)):
        per_row, total = residuals.per_row[output], 0.0
        first, offset = per_row[rows[0]], residuals.per_node[node, output]
        for i in range(len(rows)):
            residual = per_row[rows[i]]
            differ |= residual != first
            target = pseudo_target(residual - offset, residuals.clip)
            targets[output, i] = target
            total += target
        mean = np.float32(total / len(rows))
        for i in range(len(rows)):
            targets[output, i] -= mean
    return differ


class Variance(NamedTuple):
    """The decrease in the pseudo-targets' sum of squares, over all outputs."""

    residuals: Residuals
    targets: np.ndarray

    def prepare(self, rows: np.ndarray, node: int) -> tuple[bool, int]:
        return _centre_targets(self.residuals, rows, node, self.targets), len(rows)

    def score(self, size: int, values: np.ndarray, thresholds: Float32x8) -> tuple[Float32x8, Float32x8]:
        squares = count = splat(0.0)
        for output in range(len(self.targets)):
            left = count = splat(0.0)
            for i in range(size):
                codes = load(values, i * WIDTH)
                left += where_le(codes, thresholds, self.targets[output, i], 0.0)
                count += where_le(codes, thresholds, 1.0, 0.0)
            squares += left * left
        return squares * size / (count * (size - count)), count


class Gaussian(NamedTuple):
    """The decrease in ½ log det(covariance + ridge) of the pseudo-targets, each child counted by its size."""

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
        return differ, (size, ridge, extract_lane(whole, 0))

    def score(
        self, summary: tuple[int, float, float], values: np.ndarray, thresholds: Float32x8
    ) -> tuple[Float32x8, Float32x8]:
        size, ridge, whole = summary
        left, count = _entropy(self, size, ridge, values, thresholds, 1.0, 0.0)
        right, _ = _entropy(self, size, ridge, values, thresholds, 0.0, 1.0)
        return whole - left - right, count


@jitable
def _entropy(
    work: Gaussian,
    size: int,
    ridge: float,
    values: np.ndarray,
    thresholds: Float32x8,
    left: float,
    right: float,
) -> tuple[Float32x8, Float32x8]:
    """(rows × entropy, rows) of the sides that are flagged 1, by an L·D·Lᵀ factorisation in each lane."""
    targets, outputs = work.targets, len(work.targets)
    stride = 0 if left == right else WIDTH  # the whole node needs no codes
    log_det = count = splat(0.0)
    for a in range(outputs):
        for b in range(a + 1):
            count = total = product = splat(0.0)
            for i in range(size):
                inside = where_le(load(values, i * stride), thresholds, left, right)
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
                entry = where_le(entry, 0.0, ridge, entry + ridge)
                log_det += log(entry)
            store(work.factor, (a * outputs + b) * WIDTH, entry)
    return 0.5 * count * log_det, count


Criterion = Entropy | Variance | Gaussian
