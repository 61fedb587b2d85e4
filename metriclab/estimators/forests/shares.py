"""The class counts in each leaf, stored sparsely: never more entries than a tree has rows.

Pickled forests name this module and `LeafCounts`, so neither can be renamed.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from metriclab.estimators.forests.compiling import kernel
from metriclab.estimators.forests.growth import GrownForest


@dataclass(frozen=True)
class LeafCounts:
    """Nodes × classes: the training rows in each leaf, unweighted. Inner nodes are empty."""

    table: csr_array

    @classmethod
    def count(cls, grown: GrownForest, labels: np.ndarray) -> "LeafCounts":
        start = np.concatenate([level.start for level in grown.levels])
        end = np.concatenate([level.end for level in grown.levels])
        nodes = (grown.levels[0].order, start, end, grown.trees.child, labels)
        bounds = np.zeros(len(start) + 1, np.int32)
        # Only the pages that get written take up memory.
        classes, counts = np.empty((2, len(grown.levels[0].order)), np.int32)
        _count_runs(*nodes, bounds, classes, counts)
        entries = (counts[: bounds[-1]].copy(), classes[: bounds[-1]].copy(), bounds)
        return cls(csr_array(entries, shape=(len(start), int(labels[-1]) + 1)))

    def merged(self, ancestors: np.ndarray) -> "LeafCounts":
        """With each leaf's rows counted in its ancestor."""
        cells = self.table.tocoo()
        nodes = ancestors[cells.row].astype(np.int32)
        return LeafCounts(csr_array((cells.data, (nodes, cells.col)), shape=cells.shape))

    def probabilities(self, leaves: np.ndarray) -> np.ndarray:
        """Rows × classes: the mean of the class fractions in `leaves`, which is trees × rows."""
        totals = np.zeros((leaves.shape[1], self.table.shape[1]))
        _add_fractions(leaves, self.table.indptr, self.table.indices, self.table.data, totals)
        totals /= len(leaves)
        return totals


@kernel
def _count_runs(
    order: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    child: np.ndarray,
    labels: np.ndarray,
    bounds: np.ndarray,
    classes: np.ndarray,
    counts: np.ndarray,
) -> None:
    entry = 0
    for node in range(len(child)):
        if child[node] == node:
            head, tail = np.int64(start[node]), np.int64(end[node])
            last = labels[order[tail - 1]]
            while head < tail:
                label = labels[order[head]]
                stop = tail if label == last else head + 1
                while stop < tail and labels[order[stop]] == label:
                    stop += 1
                classes[entry], counts[entry] = label, stop - head
                entry, head = entry + 1, stop
        bounds[node + 1] = entry


@kernel
def _add_fractions(
    leaves: np.ndarray, bounds: np.ndarray, classes: np.ndarray, counts: np.ndarray, totals: np.ndarray
) -> None:
    for tree in range(len(leaves)):
        for row in range(len(totals)):
            leaf, size = leaves[tree, row], 0
            for entry in range(bounds[leaf], bounds[leaf + 1]):
                size += counts[entry]
            for entry in range(bounds[leaf], bounds[leaf + 1]):
                totals[row, classes[entry]] += counts[entry] / size
