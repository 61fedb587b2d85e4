"""Ranks by counting, with no list of neighbours.

A right answer's rank is one more than the number of rows ahead of it. The right answers' keys (the *bars*)
are cheap to compute first. A wrong row then matters only if it beats the last bar that can still finish
within the depth that the metrics read, so one comparison discards nearly all of a tile.
"""

from threading import Lock

import numpy as np

from metriclab.evaluation.blocks import blocks, in_threads
from metriclab.evaluation.metrics import Hits
from metriclab.evaluation.space import NEVER
from metriclab.evaluation.task import Task
from metriclab.evaluation.tiles import Tiles

# Measuring a pair again costs about as much as placing this many rows among the bars.
_MEASURE_COST = 12


def measure_bars(task: Task, queries: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each query in turn, `lengths` slots: its sorted bars (or none of them), and then NEVER."""
    bars, starts = np.full(lengths.sum(), NEVER), lengths.cumsum() - lengths
    owners = np.flatnonzero(lengths > 1)
    owners = owners[task.labels[queries[owners]].argsort()]

    def work(few: slice) -> None:
        block = queries[owners[few]]
        rows = task.rows_with(task.labels[block])
        keys = task.space.keys(task.space.distances(block, rows), rows)
        keys[task.labels[block, None] != task.gallery_labels[rows]] = NEVER
        keys[task.groups.hides(block[:, None], rows)] = NEVER
        keys.sort()
        owner, place = np.nonzero(keys != NEVER)
        bars[starts[owners[few]][owner] + place] = keys[owner, place]

    in_threads(work, blocks(len(owners), 64))
    return bars


class Tally:
    """The counts for one block of queries. Query i owns the slots from starts[i] to ends[i]."""

    def __init__(
        self, task: Task, tiles: Tiles, part: slice, depths: np.ndarray, lengths: np.ndarray, bars: np.ndarray
    ) -> None:
        """Count to each query's depth, where 0 is not at all. `bars` is from `measure_bars`."""
        self.task, self.tiles, self.part, self.lengths, self.bars = task, tiles, part, lengths, bars
        self.queries = np.arange(part.start, part.stop)
        self.depths = depths.copy()
        self.ends = lengths.cumsum() - 1
        self.starts = self.ends + 1 - lengths
        # A slot counts the rows from the bar before it up to its own, and begins with the bar itself.
        self.counts = np.ones(len(self.bars), np.int32)
        self.spent = np.zeros(len(self.queries), np.int64)
        self.floors = np.full(len(self.queries), -np.inf, np.float32)
        self.lock = Lock()
        self._raise_floors()

    def open_with(self, tile: np.ndarray) -> None:
        """Raise the floors ahead of the first tile: what lies beyond the depth in it does so overall."""
        depth = int((self.depths + self.task.groups.sizes[self.part]).max())
        if 2 * depth < tile.shape[1]:
            edge = self.tiles.distances(np.partition(tile, -depth)[:, -depth])
            self._raise_to(edge + self.tiles.slack(self.queries, edge))

    def add(self, tile: np.ndarray, first_row: int, mirrored: bool = False) -> None:
        """Count a tile of closeness: queries × gallery rows from `first_row`, or the reverse if mirrored."""
        with self.lock:
            passed = np.flatnonzero(tile >= (self.floors if mirrored else self.floors[:, None]))
            if len(passed):
                down = passed // tile.shape[1]
                across = passed - down * tile.shape[1]
                owners, rows = (across, down) if mirrored else (down, across)
                self._count(owners, rows + first_row, tile.take(passed))
                self._raise_floors()

    def result(self) -> tuple[np.ndarray, Hits]:
        """The queries that were counted to the end, and their hits."""
        ranks, done = self._ranks(), self.depths > 0
        found = ranks <= self.depths.repeat(self.lengths)
        found[self.ends] = False
        owner = (done.cumsum() - 1).repeat(self.lengths)[found]
        return self.queries[done], Hits(self.task.relevant[self.part][done], owner, ranks[found])

    def _count(self, owners: np.ndarray, rows: np.ndarray, closeness: np.ndarray) -> None:
        task, space, queries = self.task, self.task.space, owners + self.part.start
        wrong = np.flatnonzero(
            (task.labels[queries] != task.gallery_labels[rows]) & ~task.groups.hides(queries, rows)
        )
        owners, queries, rows = owners[wrong], queries[wrong], rows[wrong]
        distances = self.tiles.distances(closeness[wrong])
        slack = self.tiles.slack(queries, distances)
        slots = self._slots(owners, (distances - slack).view(np.int64))
        close = np.flatnonzero(self.bars[slots] <= (distances + slack).view(np.int64))

        self.spent += np.bincount(owners, minlength=len(self.spent))
        self.spent += np.bincount(owners[close], minlength=len(self.spent)) * _MEASURE_COST
        self.depths[self.spent > len(space.gallery) // 3] = 0  # sorting all rows is now the cheaper way

        close = close[self.depths[owners[close]] > 0]
        if len(close):
            keys = space.keys(space.pair_distances(queries[close], rows[close]), rows[close])
            slots[close] = self._slots(owners[close], keys)
        np.add.at(self.counts, slots, np.int32(1))

    def _slots(self, owners: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The slot of each owner's first bar that is not below its key: many binary searches in step."""
        slots, ends = self.starts[owners], self.ends[owners]
        for power in reversed(range(int(self.lengths.max() - 1).bit_length())):
            step = 1 << power
            slots += (self.bars.take(np.minimum(slots + (step - 1), ends)) < keys) * step
        return slots

    def _ranks(self) -> np.ndarray:
        """Each bar's rank among the rows counted so far."""
        running = self.counts.cumsum()
        return running - (running[self.starts] - self.counts[self.starts]).repeat(self.lengths)

    def _raise_floors(self) -> None:
        running = self.counts.cumsum()
        before = running[self.starts] - self.counts[self.starts]
        last = np.minimum(running.searchsorted(before + self.depths, "right"), self.ends) - 1
        live = last >= self.starts
        self._raise_to(np.where(live, self.bars[last], 0).view(np.float64))
        self.floors[~live] = np.inf

    def _raise_to(self, distances: np.ndarray) -> None:
        floors = self.tiles.ceiling - distances - self.tiles.slack(self.queries, distances)
        np.maximum(self.floors, floors, out=self.floors)
