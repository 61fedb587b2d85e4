"""Each training row's margin, p(y|x) − max of the other p(k|x), kept up to date as the trees grow.

Labels are class numbers in ascending order, overall and within every node.
"""

import numpy as np

from metriclab.estimators.forests.compiling import jitable, kernel
from metriclab.estimators.forests.simd import WIDTH, Float32x8, aligned_zeros, load, splat, store
from metriclab.estimators.forests.trees import Level
from metriclab.estimators.workers import Workers

MAX_DENSE_CLASSES = 128
_MAX_CELLS = 2**27  # over all workers' tables


class DenseMargins:
    """For few classes: a rows × classes table of votes, to which each split adds its change.

    Votes are whole numbers, which float32 adds exactly. So sums do not depend on the number of threads.
    """

    def __init__(self, labels: np.ndarray, n_trees: int, workers: Workers) -> None:
        self.labels, self.workers = labels, workers
        self.unit = float(max(1, 2**22 // n_trees))
        self.full_vote = self.unit * n_trees
        counts = np.bincount(labels)
        width = -(-len(counts) // WIDTH) * WIDTH
        n_tables = int(np.clip(_MAX_CELLS // (len(labels) * width), 1, workers.count))
        self.votes = aligned_zeros(n_tables, len(labels), width)
        self.votes[0, :, : len(counts)] = n_trees * np.rint(counts * (self.unit / len(labels)))
        # For each worker: two children's class counts, then their changes in votes.
        self.counts = [aligned_zeros(4, width) for _ in range(n_tables)]

    def advance(self, children: Level) -> None:
        def task(worker: int, first: int, stop: int) -> None:
            _shift_votes(
                children, first, stop, self.labels, self.unit, self.counts[worker], self.votes[worker]
            )

        self.workers.over_nodes(task, children.end[1::2] - children.start[::2], len(self.votes))

    def margins(self) -> np.ndarray:
        margins = np.empty(len(self.labels))
        self.workers.over_range(
            lambda _, first, stop: _dense_margins(self.votes, self.labels, first, stop, margins),
            len(margins),
            cost=1,
        )
        return margins / self.full_vote


@jitable
def _votes(counts: Float32x8, scale: float) -> Float32x8:
    return counts * scale + 8388608.0 - 8388608.0  # float32 has no fractions past 2²³


@kernel
def _shift_votes(
    level: Level,
    first: int,
    stop: int,
    labels: np.ndarray,
    unit: float,
    counts: np.ndarray,
    votes: np.ndarray,
) -> None:
    """For each pair of children, replace the parent's class fractions by the child's in its rows' votes."""
    width = votes.shape[1]
    for pair in range(first, stop):
        for side in range(2):
            rows = level.order[level.start[2 * pair + side] : level.end[2 * pair + side]]
            run_start, previous = 0, labels[rows[0]]
            for i in range(len(rows)):
                label = labels[rows[i]]
                run_start = i if label != previous else run_start
                previous = label
                counts[side, label] = i + 1 - run_start
        head, middle, tail = level.start[2 * pair], level.end[2 * pair], level.end[2 * pair + 1]
        for k in range(0, width, WIDTH):
            left, right = load(counts, k), load(counts, width + k)
            before = _votes(left + right, unit / (tail - head))
            store(counts, 2 * width + k, _votes(left, unit / (middle - head)) - before)
            store(counts, 3 * width + k, _votes(right, unit / (tail - middle)) - before)
            store(counts, k, splat(0.0))
            store(counts, width + k, splat(0.0))
        rows = level.order[head:tail]
        for i in range(len(rows)):
            cell, change = rows[i] * width, (2 + (i >= middle - head)) * width
            k = 0
            while k < width:
                store(votes, cell + k, load(votes, cell + k) + load(counts, change + k))
                k += WIDTH


@kernel
def _dense_margins(votes: np.ndarray, labels: np.ndarray, first: int, stop: int, margins: np.ndarray) -> None:
    """Move all workers' votes into the first table, and read each row's margin there."""
    n_tables, n_rows, width = votes.shape
    for row in range(first, stop):
        for table in range(1, n_tables):
            for k in range(row * width, (row + 1) * width, WIDTH):
                store(votes, k, load(votes, k) + load(votes, table * n_rows * width + k))
                store(votes, table * n_rows * width + k, splat(0.0))
        runner_up = np.float32(0)
        for k in range(width):
            vote = np.float32(0) if k == labels[row] else votes[0, row, k]
            runner_up = vote if vote > runner_up else runner_up
        margins[row] = votes[0, row, labels[row]] - runner_up


class SparseMargins:
    """For many classes: each leaf lists its classes, in memory that does not depend on their number.

    Fractions under 1 / MAX_DENSE_CLASSES are left out, which moves a margin by less than that and keeps
    every list short. A leaf's list lies at the same place as its rows do in `Level.order`.
    """

    def __init__(self, labels: np.ndarray, n_trees: int, workers: Workers) -> None:
        self.labels, self.workers = labels, workers
        self.lists = np.empty(n_trees * len(labels), [("label", np.uint32), ("fraction", np.float32)])
        self.spans = np.empty((n_trees, len(labels), 2), np.uint32)  # the list of each row's leaf
        self.totals = np.empty((workers.count, labels[-1] + 1), np.float32)
        rows = np.arange(len(labels), dtype=np.uint32)
        root = np.array([0, len(rows)], np.int32)
        self.advance(Level(rows, root[:1], root[1:], np.empty(0, np.int64)))
        self.spans[1:] = self.spans[0]

    def advance(self, children: Level) -> None:
        def task(_: int, first: int, stop: int) -> None:
            _list_fractions(children, first, stop, self.labels, self.lists, self.spans)

        self.workers.over_nodes(task, children.sizes)

    def margins(self) -> np.ndarray:
        margins, n_trees = np.empty(len(self.labels)), len(self.spans)

        def task(worker: int, first: int, stop: int) -> None:
            _sparse_margins(self.lists, self.spans, self.labels, first, stop, self.totals[worker], margins)

        self.workers.over_range(task, len(margins), cost=n_trees)
        return margins / n_trees


@kernel
def _list_fractions(
    level: Level, first: int, stop: int, labels: np.ndarray, lists: np.ndarray, spans: np.ndarray
) -> None:
    for node in range(first, stop):
        head, tail = level.start[node], level.end[node]
        listed = run_start = head
        for i in range(head + 1, tail + 1):
            if i == tail or labels[level.order[i]] != labels[level.order[run_start]]:
                if (i - run_start) * MAX_DENSE_CLASSES >= tail - head:
                    lists[listed].label = labels[level.order[run_start]]
                    lists[listed].fraction = (i - run_start) / (tail - head)
                    listed += 1
                run_start = i
        tree = head // len(labels)
        for i in range(head, tail):
            spans[tree, level.order[i], 0] = head
            spans[tree, level.order[i], 1] = listed


@kernel
def _sparse_margins(
    lists: np.ndarray,
    spans: np.ndarray,
    labels: np.ndarray,
    first: int,
    stop: int,
    totals: np.ndarray,
    margins: np.ndarray,
) -> None:
    for row in range(first, stop):
        for k in range(len(totals)):
            totals[k] = 0
        own, runner_up = labels[row], np.float32(0)
        for tree in range(len(spans)):
            for i in range(spans[tree, row, 0], spans[tree, row, 1]):
                label = lists[i].label
                total = totals[label] = totals[label] + lists[i].fraction
                if total > runner_up and label != own:
                    runner_up = total
        margins[row] = totals[own] - runner_up
