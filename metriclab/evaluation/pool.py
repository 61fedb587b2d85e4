"""What re-ranking reads: the queries and the gallery as one set of rows, and each row's nearest ones."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks
from metriclab.evaluation.given import Given
from metriclab.evaluation.space import Points, Space
from metriclab.evaluation.tiles import Tiles

_PAIRS = 2**23  # in one block
_FOLD = 16  # a row of a block is folded this often to find its floor


@dataclass(frozen=True)
class Squared(Points):
    """The caller's distances among one set of rows, squared as a `Space`'s are.

    A row is at 0 from itself. If it has negative distances, they are all counted from the lowest.
    """

    given: Given

    def distances(self, queries: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        values, own = self.given.distances(queries), (np.arange(len(queries)), queries)
        values[own] = np.fmin(values[own], 0)
        if not ((lowest := values.min(axis=1, keepdims=True)) > -np.inf).all():
            query, row = np.argwhere(~(values > -np.inf))[0]
            raise InputError(
                f"The distance from row {queries[query]} to row {row} is {values[query, row]}. "
                "Re-ranking reads every pair: give it a number, or infinity."
            )
        values -= lowest
        values[own] = 0
        return np.square(values if rows is None else values[:, rows])

    def pair_distances(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Distances from queries[i], which are in order, to rows[i]."""
        out = np.empty(len(queries))
        for part in blocks(len(self.queries), _PAIRS // 8 // len(self.gallery)):
            pairs = slice(*queries.searchsorted([part.start, part.stop]))
            tile = self.distances(np.arange(part.start, part.stop))
            out[pairs] = tile[queries[pairs] - part.start, rows[pairs]]
        return out

    @property
    def threadsafe(self) -> bool:
        return False


Pool = Space | Squared


def pooled(space: Space | Given) -> Pool:
    """The queries followed by a separate gallery, as one leave-one-out space."""
    rows = space.queries if space.leave_one_out else np.concatenate([space.queries, space.gallery])
    if isinstance(space, Given):
        if not space.all_pairs:
            raise InputError(
                "Re-ranking also needs the distances among the queries and among the gallery rows. "
                "Give one square matrix of the queries followed by the gallery rows."
            )
        return Squared(rows, rows, replace(space, queries=rows, gallery=rows))
    halves = np.concatenate([space.query_halves, space.gallery_halves])[: len(rows)]
    return replace(space, queries=rows, gallery=rows, query_halves=halves, gallery_halves=halves)


@dataclass(frozen=True)
class Lists:
    """Each array has one entry for each row of a pool."""

    rows: np.ndarray  # its k nearest rows, itself first if it was searched, and ties to the lower row
    distances: np.ndarray  # to those
    farthest: np.ndarray  # the largest finite distance to any searched row, or 1 if that is 0

    @classmethod
    def of(cls, pool: Pool, k: int, first: int = 0) -> Self:
        """Every row's list, among the rows from `first`."""
        count, size = len(pool.gallery), len(pool.gallery) - first
        k = min(k, size)
        lists = cls(np.empty((count, k), np.int64), np.empty((count, k)), np.empty(count))
        tiles = Tiles(pool) if isinstance(pool, Space) else None

        def work(part: slice) -> None:
            queries = np.arange(part.start, part.stop)
            if tiles:
                tile = tiles.closeness(part, slice(first, None))
                floor = _floor(tile, k)
                floor -= 3 * tiles.slack(queries, tiles.distances(floor))
                owners, rows = np.divmod(np.flatnonzero(tile >= floor[:, None]), size)
                distances = tiles.space.pair_distances(queries[owners], rows + first)
                farthest = tiles.space.pair_distances(queries, tile.argmin(axis=1) + first)
            else:
                tile = pool.distances(queries)[:, first:]
                owners, rows = np.divmod(np.flatnonzero(tile <= -_floor(-tile, k)[:, None]), size)
                distances, farthest = tile[owners, rows], tile.max(axis=1, where=tile < np.inf, initial=0)
            order = np.lexsort((distances, rows + first != queries[owners], owners))
            order = order[owners.searchsorted(np.arange(len(queries)))[:, None] + np.arange(k)]
            lists.rows[part], lists.distances[part] = rows[order] + first, distances[order]
            lists.farthest[part] = np.where(farthest > 0, farthest, 1)

        pool.in_blocks(work, blocks(count, _PAIRS // size // (1 if tiles else 8)))
        return lists


def _floor(tile: np.ndarray, k: int) -> np.ndarray:
    """For each row, a value that its `k` largest reach, and few others."""
    folds = min(max(tile.shape[1] // (4 * k), 1), _FOLD)
    peaks = tile[:, : tile.shape[1] // folds * folds].reshape(len(tile), folds, -1).max(axis=1)
    return np.partition(peaks, -k)[:, -k]
