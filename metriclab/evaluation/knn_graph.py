"""The k-nearest-neighbour graph that re-ranking reads, over the queries and the gallery together."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks
from metriclab.evaluation.custom_distances import CustomDistances
from metriclab.evaluation.distances import MetricDistances, PairwiseDistances
from metriclab.evaluation.tiles import Tiles

_PAIRS = 2**23  # in one block
_FOLD = 16  # the top-k threshold is found among the maxima of groups of this many values


@dataclass(frozen=True)
class SquaredDistances(PairwiseDistances):
    """The user's distances among one set of rows, squared like the built-in ones.

    A row is at 0 from itself. If it has negative distances, they are all shifted so that the lowest is 0.
    """

    custom: CustomDistances

    def distances(self, queries: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        values, own = self.custom.distances(queries), (np.arange(len(queries)), queries)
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


CombinedDistances = MetricDistances | SquaredDistances


def combine(pairwise: MetricDistances | CustomDistances) -> CombinedDistances:
    """The queries followed by a separate gallery, as one leave-one-out set."""
    rows = (
        pairwise.queries if pairwise.leave_one_out else np.concatenate([pairwise.queries, pairwise.gallery])
    )
    if isinstance(pairwise, CustomDistances):
        if not pairwise.all_pairs:
            raise InputError(
                "Re-ranking also needs the distances among the queries and among the gallery rows. "
                "Give one square matrix of the queries followed by the gallery rows."
            )
        return SquaredDistances(rows, rows, replace(pairwise, queries=rows, gallery=rows))
    half_norms = np.concatenate([pairwise.query_half_norms, pairwise.gallery_half_norms])[: len(rows)]
    return replace(
        pairwise, queries=rows, gallery=rows, query_half_norms=half_norms, gallery_half_norms=half_norms
    )


@dataclass(frozen=True)
class KnnGraph:
    """The nearest neighbours of each combined row. Each array has one entry for each row."""

    rows: np.ndarray  # its k nearest rows, itself first if it was searched, and ties to the lower row
    distances: np.ndarray  # to those
    farthest: np.ndarray  # the largest finite distance to any searched row, or 1 if that is 0

    @classmethod
    def of(cls, combined: CombinedDistances, k: int, first: int = 0) -> Self:
        """Find every row's `k` nearest among the rows from `first` on."""
        count, size = len(combined.gallery), len(combined.gallery) - first
        k = min(k, size)
        graph = cls(np.empty((count, k), np.int64), np.empty((count, k)), np.empty(count))
        tiles = Tiles(combined) if isinstance(combined, MetricDistances) else None

        def work(part: slice) -> None:
            queries = np.arange(part.start, part.stop)
            if tiles:
                tile = tiles.similarity(part, slice(first, None))
                threshold = _top_k_threshold(tile, k)
                threshold -= 3 * tiles.error_bound(queries, tiles.distances(threshold))
                query_indices, rows = np.divmod(np.flatnonzero(tile >= threshold[:, None]), size)
                distances = tiles.pairwise.pair_distances(queries[query_indices], rows + first)
                farthest = tiles.pairwise.pair_distances(queries, tile.argmin(axis=1) + first)
            else:
                tile = combined.distances(queries)[:, first:]
                threshold = -_top_k_threshold(-tile, k)
                query_indices, rows = np.divmod(np.flatnonzero(tile <= threshold[:, None]), size)
                distances = tile[query_indices, rows]
                farthest = tile.max(axis=1, where=tile < np.inf, initial=0)
            order = np.lexsort((distances, rows + first != queries[query_indices], query_indices))
            order = order[query_indices.searchsorted(np.arange(len(queries)))[:, None] + np.arange(k)]
            graph.rows[part], graph.distances[part] = rows[order] + first, distances[order]
            graph.farthest[part] = np.where(farthest > 0, farthest, 1)

        combined.in_blocks(work, blocks(count, _PAIRS // size // (1 if tiles else 8)))
        return graph


def _top_k_threshold(tile: np.ndarray, k: int) -> np.ndarray:
    """For each row, a value that its `k` largest reach, and few others."""
    folds = min(max(tile.shape[1] // (4 * k), 1), _FOLD)
    maxima = tile[:, : tile.shape[1] // folds * folds].reshape(len(tile), folds, -1).max(axis=1)
    return np.partition(maxima, -k)[:, -k]
