"""Neighbour search in an inverted file: vectors lie cell by cell, and a query scans the cells nearest to it.

For many queries, FAISS finds the cells and scans them. The vectors are whole and stay in a plain array, which
can be mapped from disk, so a large index opens at once and its similarities are exact. An exact index is one
cell.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks, in_threads
from metriclab.evaluation.space import Space
from metriclab.serving.checksums import unverified

_SPARE = 8  # candidates beyond those needed, so that near-ties at the end are among them
_LISTED = 2**21  # candidates held at once
_ASKERS = 256  # queries in one scan
_RESCORED = 2**14  # candidates measured exactly at once


@dataclass(frozen=True, eq=False)
class Cells:
    vectors: np.ndarray  # of length 1, cell after cell
    starts: np.ndarray  # the first row of each cell, and then the number of rows
    centres: np.ndarray
    probes: int = 1  # cells that a query scans
    recall: float | None = None  # of the 10 nearest, as measured; None if the search is exact
    verify: Callable[..., None] = unverified  # takes a range of rows

    @classmethod
    def exact(cls, vectors: np.ndarray) -> "Cells":
        return cls(vectors, np.array([0, len(vectors)]), np.zeros((1, vectors.shape[1]), np.float32))

    def __len__(self) -> int:
        return len(self.vectors)

    def rows(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """These vectors, or all, verified if they come from a file."""
        self.verify(start, stop)
        return self.vectors[start:stop]

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The similarities and rows of each query's `k` nearest, valued and ordered as by the evaluator."""
        k = min(k, len(self))
        scores, rows = np.empty((len(queries), k)), np.empty((len(queries), k), np.int64)
        pending, width, probes = np.arange(len(queries)), k + _SPARE, self.probes
        slack = (self.vectors.shape[1] + 16) * 2.0**-22  # above the error of a difference in float32
        while len(pending):
            width, probes, again = min(width, len(self)), min(probes, len(self.centres)), []
            for part in blocks(len(pending), _LISTED // (width * probes)):
                block = pending[part]
                rough, found = self._candidates(queries[block], width, probes)
                # Small cells may hold fewer than k rows, and ties may run on past the list.
                enough = found[:, k - 1] >= 0
                settled = enough & ((rough[:, k - 1] - slack > rough[:, -1]) | (width == len(self)))
                done, found = block[settled], found[settled]
                for few in blocks(len(done), _RESCORED // width):
                    scores[done[few]], rows[done[few]] = self._rank(queries[done[few]], found[few], k)
                again.append(block[~settled])
                if not enough.all() and probes == len(self.centres):
                    raise InputError("The index holds vectors that are not numbers. Build it again.")
            pending, width, probes = np.concatenate(again), 4 * width, 2 * probes
        return scores, rows

    def best_of_others(self, queries: np.ndarray, own: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Each query's best similarity to a row whose entry in `classes` is not its `own`, or −inf."""
        best = np.full(len(queries) * self.probes, -np.inf, np.float32)

        def work(slots: np.ndarray, cell: slice) -> None:
            askers = slots // self.probes
            for part in blocks(cell.stop - cell.start, _LISTED // len(slots)):
                similarities = queries[askers] @ self.rows(cell.start, cell.stop)[part].T
                similarities[own[askers, None] == classes[cell][part]] = -np.inf
                best[slots] = np.maximum(best[slots], similarities.max(axis=1))

        self._visit(queries, self.probes, work)
        return best.reshape(len(queries), -1).max(axis=1)

    def _visit(self, queries: np.ndarray, probes: int, work: Callable[[np.ndarray, slice], None]) -> None:
        """Call `work(slots, rows)` for each cell to scan. Query i's slots start at i × `probes`."""
        chosen = np.zeros(len(queries), int)
        if len(self.centres) > 1:
            chosen = _scan(queries, self.centres, probes)[1].ravel()
        order = chosen.argsort(kind="stable")
        cells, firsts = np.unique(chosen[order], return_index=True)
        visits = [
            (slots[part], slice(*self.starts[cell : cell + 2].tolist()))
            for cell, slots in zip(cells, np.split(order, firsts[1:]), strict=True)
            for part in blocks(len(slots), _ASKERS)
            if self.starts[cell] < self.starts[cell + 1]
        ]
        in_threads(lambda visit: work(*visit), visits)

    def _candidates(self, queries: np.ndarray, width: int, probes: int) -> tuple[np.ndarray, np.ndarray]:
        """Similarities in float32 and rows, best first. A list that the cells cannot fill ends in −1."""
        if len(queries) == 1:
            return self._lone_candidates(queries[0], width, probes)
        similarities = np.full((len(queries) * probes, width), -np.inf, np.float32)
        rows = np.full(similarities.shape, -1)

        def work(slots: np.ndarray, cell: slice) -> None:
            values, places = _scan(queries[slots // probes], self.rows(cell.start, cell.stop), width)
            similarities[slots, : values.shape[1]] = values
            rows[slots, : values.shape[1]] = np.where(places < 0, -1, places + cell.start)

        self._visit(queries, probes, work)
        similarities, rows = similarities.reshape(len(queries), -1), rows.reshape(len(queries), -1)
        best = (-similarities).argsort(axis=1)[:, :width]
        return np.take_along_axis(similarities, best, 1), np.take_along_axis(rows, best, 1)

    def _lone_candidates(self, query: np.ndarray, width: int, probes: int) -> tuple[np.ndarray, np.ndarray]:
        """The same for one query, whose products take less time than handing its cells out."""
        cells = np.vecdot(self.centres, query).argpartition(-probes)[-probes:]
        spans = list(zip(self.starts[cells].tolist(), self.starts[cells + 1].tolist(), strict=True))
        products = [np.vecdot(self.rows(*span), query) for span in spans]
        costs = -np.concatenate([*products, np.full(width, -np.inf, np.float32)])  # NaN sorts after these
        rows = np.concatenate([*(np.arange(*span) for span in spans), np.full(width, -1)])
        best = costs.argpartition(width - 1)[:width]
        best = best[costs[best].argsort()]
        return -costs[None, best], rows[None, best]

    def _rank(self, queries: np.ndarray, found: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        rows, each = np.unique(found[found >= 0]), np.arange(len(queries))
        space = Space.of(np.concatenate([queries, self.vectors[rows]]), None, "cosine")
        places = len(queries) + rows.searchsorted(found.ravel())
        distances = space.pair_distances(each.repeat(found.shape[1]), places).reshape(found.shape)
        distances[found < 0] = np.inf
        best = each[:, None], np.lexsort((found, distances))[:, :k]
        return space.scores(distances[best]), found[best]


def _scan(queries: np.ndarray, vectors: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest inner products and their rows: `k` of them, or as many as there are."""
    import faiss  # late, since its OpenMP runtime can clash with torch's on macOS

    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)  # for this thread only; waking others takes longer than scanning a cell
    try:
        return faiss.knn(queries, vectors, int(min(k, len(vectors))), faiss.METRIC_INNER_PRODUCT)
    finally:
        faiss.omp_set_num_threads(threads)
