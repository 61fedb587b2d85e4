"""The user's own distances, precomputed or as a function. They are ranked as they are, unrounded."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import length_hint
from typing import Any, Self

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.arrays import as_array, as_matrix, as_queries_and_gallery
from metriclab.evaluation.blocks import blocks
from metriclab.evaluation.distances import EXCLUDED, PairwiseDistances

Distance = Callable[[np.ndarray, np.ndarray], Any]

_BROADCAST = 2**22  # queries × rows × dimensions in one call, since a function may well build all of them


@dataclass(frozen=True)
class CustomDistances(PairwiseDistances):
    """Queries and a gallery, compared by a function. For a precomputed matrix they are its indices."""

    distance: Distance
    all_pairs: bool = True  # whether it also compares queries with queries, and the gallery with itself

    @classmethod
    def of_function(cls, distance: Distance, embeddings: Any, gallery: Any) -> Self:
        if not callable(distance):
            raise InputError(f"distance must be a function of queries and gallery rows, not {distance!r}.")
        sides = list(as_queries_and_gallery(embeddings, gallery).values())
        # A view, so that a gallery that is the same array does not stand for leave-one-out.
        return cls(sides[0], sides[0] if gallery is None else sides[1].view(), distance)

    @classmethod
    def of_matrix(cls, distances: Any, labels: Any, gallery_labels: Any) -> Self:
        """With a gallery, the matrix is queries × gallery rows, or square with the queries first."""
        matrix = as_matrix(distances, "distances", finite=False)
        queries, gallery = (np.arange(length)[:, None] for length in matrix.shape)

        def read(query_ids: np.ndarray, gallery_ids: np.ndarray) -> np.ndarray:
            first, last = gallery_ids[[0, -1], 0]
            in_order = last - first == len(gallery_ids) - 1 and (np.diff(gallery_ids[:, 0]) == 1).all()
            return matrix[query_ids[:, 0], first : last + 1] if in_order else matrix[query_ids, gallery_ids.T]

        if gallery_labels is None:
            if len(queries) != len(gallery):
                raise InputError(
                    f"Precomputed distances of shape {matrix.shape} are not square. "
                    "If they are queries × gallery rows, give gallery_labels."
                )
            return cls(queries, queries, read)
        count, rest = map(length_hint, (labels, gallery_labels))
        if count and rest and matrix.shape == (count + rest,) * 2:
            return cls(queries[:count], gallery[count:], read)
        return cls(queries, gallery, read, all_pairs=False)

    def distances(self, queries: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        left, right = self.queries[queries], self.gallery if rows is None else self.gallery[rows]
        out = np.empty((len(left), len(right)))
        for part in blocks(len(right), _BROADCAST // left.size):
            tile = as_array(self.distance(left, right[part]), "distances")
            if tile.shape != (shape := out[:, part].shape):
                raise InputError(
                    f"The distance must return the shape {shape}, queries × gallery rows, not {tile.shape}."
                )
            out[:, part] = tile
        return np.negative(out, out=out) if getattr(self.distance, "is_inverted", False) else out

    @property
    def threadsafe(self) -> bool:
        return False

    def nearest_rows(self, queries: np.ndarray, excluded: np.ndarray, k: int) -> np.ndarray:
        """The `k` nearest gallery rows that are not `excluded`, with EXCLUDED past the last."""
        distances = self.distances(queries)
        if (unknown := np.isnan(distances) & ~excluded).any():
            query, row = np.argwhere(unknown)[0]
            raise InputError(
                f"The distance from query {queries[query]} to row {row} is NaN. Check what produced it."
            )
        order = sortable(distances)
        order[excluded] = EXCLUDED
        keys = order & ~self.row_mask | np.arange(order.shape[1])
        if k < order.shape[1]:
            last = np.partition(order, k - 1)[:, k - 1, None]
            ahead, tied = order < last, order == last
            tied &= tied.cumsum(1, dtype=np.int32) <= k - ahead.sum(1, keepdims=True)
            keys = keys[ahead | tied].reshape(-1, k)
        rows = np.sort(keys) & self.row_mask  # nearly in order, which makes the stable sort quick
        rows = np.take_along_axis(rows, np.take_along_axis(order, rows, 1).argsort(kind="stable"), 1)
        return np.where(np.take_along_axis(excluded, rows, 1), EXCLUDED, rows)


def sortable(values: np.ndarray) -> np.ndarray:
    """Integers of the same size, in the order of the floats `values`. Both zeros give 0."""
    bits = np.abs(values).view(f"i{values.itemsize}")
    return np.negative(bits, out=bits, where=values < 0)
