"""Computes ranks by counting, with no list of neighbours.

A positive's rank is one more than the number of rows ahead of it. The positives' keys are cheap to compute
first. A negative then matters only if it is nearer than the last positive that can still rank within the
depth that the metrics read, so one comparison with a threshold discards nearly all of a tile.
"""

from threading import Lock

import numpy as np

from metriclab.evaluation.blocks import blocks, in_threads
from metriclab.evaluation.distances import EXCLUDED
from metriclab.evaluation.metrics import Hits
from metriclab.evaluation.task import Task
from metriclab.evaluation.tiles import Tiles

# Recomputing a pair exactly costs about as much as placing this many rows among the positives.
_MEASURE_COST = 12


def sorted_positive_keys(task: Task, queries: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each query in turn, `lengths` slots: its positives' sorted keys (or none), then EXCLUDED."""
    positive_keys, starts = np.full(lengths.sum(), EXCLUDED), lengths.cumsum() - lengths
    query_indices = np.flatnonzero(lengths > 1)
    query_indices = query_indices[task.labels[queries[query_indices]].argsort()]

    def work(chunk: slice) -> None:
        block = queries[query_indices[chunk]]
        rows = task.rows_with(task.labels[block])
        keys = task.pairwise.keys(task.pairwise.distances(block, rows), rows)
        keys[task.labels[block, None] != task.gallery_labels[rows]] = EXCLUDED
        keys[task.groups.excludes(block[:, None], rows)] = EXCLUDED
        keys.sort()
        query_index, position = np.nonzero(keys != EXCLUDED)
        positive_keys[starts[query_indices[chunk]][query_index] + position] = keys[query_index, position]

    in_threads(work, blocks(len(query_indices), 64))
    return positive_keys


class RankCounter:
    """The counts for one block of queries. Query i owns the slots from starts[i] to ends[i]."""

    def __init__(
        self,
        task: Task,
        tiles: Tiles,
        part: slice,
        depths: np.ndarray,
        lengths: np.ndarray,
        positive_keys: np.ndarray,
    ) -> None:
        """Count to each query's depth, and skip those of depth 0. See `sorted_positive_keys`."""
        self.task, self.tiles, self.part, self.lengths, self.positive_keys = (
            task,
            tiles,
            part,
            lengths,
            positive_keys,
        )
        self.queries = np.arange(part.start, part.stop)
        self.depths = depths.copy()
        self.ends = lengths.cumsum() - 1
        self.starts = self.ends + 1 - lengths
        # A slot counts the rows between the previous positive and its own, starting at 1 for that positive.
        self.counts = np.ones(len(self.positive_keys), np.int32)
        self.cost = np.zeros(len(self.queries), np.int64)
        self.thresholds = np.full(len(self.queries), -np.inf, np.float32)
        self.lock = Lock()
        self._raise_thresholds()

    def initialise_thresholds(self, tile: np.ndarray) -> None:
        """Set thresholds from the first tile: a row beyond the depth in one tile is beyond it overall."""
        depth = int((self.depths + self.task.groups.sizes[self.part]).max())
        if 2 * depth < tile.shape[1]:
            edge = self.tiles.distances(np.partition(tile, -depth)[:, -depth])
            self._raise_to(edge + self.tiles.error_bound(self.queries, edge))

    def add(self, tile: np.ndarray, first_row: int, mirrored: bool = False) -> None:
        """Count a similarity tile: queries × gallery rows from `first_row`, transposed if `mirrored`."""
        with self.lock:
            passed = np.flatnonzero(tile >= (self.thresholds if mirrored else self.thresholds[:, None]))
            if len(passed):
                down = passed // tile.shape[1]
                across = passed - down * tile.shape[1]
                query_indices, rows = (across, down) if mirrored else (down, across)
                self._count(query_indices, rows + first_row, tile.take(passed))
                self._raise_thresholds()

    def result(self) -> tuple[np.ndarray, Hits]:
        """The queries that were counted to the end, and their hits."""
        ranks, done = self._ranks(), self.depths > 0
        found = ranks <= self.depths.repeat(self.lengths)
        found[self.ends] = False
        query_index = (done.cumsum() - 1).repeat(self.lengths)[found]
        return self.queries[done], Hits(self.task.relevant[self.part][done], query_index, ranks[found])

    def _count(self, query_indices: np.ndarray, rows: np.ndarray, similarity: np.ndarray) -> None:
        task, pairwise, queries = self.task, self.task.pairwise, query_indices + self.part.start
        negatives = np.flatnonzero(
            (task.labels[queries] != task.gallery_labels[rows]) & ~task.groups.excludes(queries, rows)
        )
        query_indices, queries, rows = query_indices[negatives], queries[negatives], rows[negatives]
        distances = self.tiles.distances(similarity[negatives])
        error_bound = self.tiles.error_bound(queries, distances)
        slots = self._slots(query_indices, (distances - error_bound).view(np.int64))
        close = np.flatnonzero(self.positive_keys[slots] <= (distances + error_bound).view(np.int64))

        self.cost += np.bincount(query_indices, minlength=len(self.cost))
        self.cost += np.bincount(query_indices[close], minlength=len(self.cost)) * _MEASURE_COST
        self.depths[self.cost > len(pairwise.gallery) // 3] = 0  # sorting all rows is now the cheaper way

        close = close[self.depths[query_indices[close]] > 0]
        if len(close):
            keys = pairwise.keys(pairwise.pair_distances(queries[close], rows[close]), rows[close])
            slots[close] = self._slots(query_indices[close], keys)
        np.add.at(self.counts, slots, np.int32(1))

    def _slots(self, query_indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """For each key, the slot of its query's first positive not below it: a batched binary search."""
        slots, ends = self.starts[query_indices], self.ends[query_indices]
        for power in reversed(range(int(self.lengths.max() - 1).bit_length())):
            step = 1 << power
            slots += (self.positive_keys.take(np.minimum(slots + (step - 1), ends)) < keys) * step
        return slots

    def _ranks(self) -> np.ndarray:
        """Each positive's rank among the rows counted so far."""
        running = self.counts.cumsum()
        return running - (running[self.starts] - self.counts[self.starts]).repeat(self.lengths)

    def _raise_thresholds(self) -> None:
        running = self.counts.cumsum()
        before = running[self.starts] - self.counts[self.starts]
        last = np.minimum(running.searchsorted(before + self.depths, "right"), self.ends) - 1
        live = last >= self.starts
        self._raise_to(np.where(live, self.positive_keys[last], 0).view(np.float64))
        self.thresholds[~live] = np.inf

    def _raise_to(self, distances: np.ndarray) -> None:
        thresholds = self.tiles.max_similarity - distances - self.tiles.error_bound(self.queries, distances)
        np.maximum(self.thresholds, thresholds, out=self.thresholds)
