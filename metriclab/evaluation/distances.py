"""The one definition of distance, which every route reproduces bit for bit.

Each vector is rounded to 26 binary places below its own length, which is as fine as float32. A dot product
of two such vectors is then exact in float64, in any order of summation, so it is the same in every
library, on every device and at every position in a matrix. With the *half norm* h = ½‖x‖² (exactly ½ for
cosine),

    distance(q, g) = max(0, h_q − q·g + h_g)        1 − cosine, or half the squared Euclidean distance.

A *key* is that distance's float64 bits with the gallery row in the lowest ones. Keys sort as integers: by
distance, and then by row. Routes that multiply in float32 trust the order of two distances only if they
differ by more than `MetricDistances.error_bound`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, Self, get_args

import numpy as np

from metriclab.evaluation.arrays import as_queries_and_gallery, gpu_of, refuse_rows
from metriclab.evaluation.blocks import blocks, in_threads
from metriclab.range_checks import require_choice

Metric = Literal["cosine", "euclidean"]

EXCLUDED = np.iinfo(np.int64).max  # the key of a pair that is left out of the ranking
_PRECISION_BITS = 26
_CACHE_BLOCK = 2**16  # float64 values that stay in a core's cache between passes


@dataclass(frozen=True)
class PairwiseDistances(ABC):
    """Queries and a gallery, with distances between them. For leave-one-out they are the same array."""

    queries: np.ndarray
    gallery: np.ndarray

    @property
    def leave_one_out(self) -> bool:
        return self.queries is self.gallery

    @property
    def row_mask(self) -> int:
        return (1 << len(self.gallery).bit_length()) - 1

    @abstractmethod
    def distances(self, queries: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Exact distances from each of `queries` to each of the gallery's `rows` (default: all)."""

    @property
    def threadsafe(self) -> bool:
        """Whether any thread may compute distances. A user's function runs only in the calling thread."""
        return True

    def in_blocks(self, work: Callable[[slice], None], parts: Iterable[slice]) -> None:
        """Call `work`, which reads distances, on each of `parts`."""
        list((in_threads if self.threadsafe else map)(work, parts))

    def keys(self, distances: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Turn `distances` to the gallery's `rows` into keys, in place."""
        keys = distances.view(np.int64)
        keys &= ~self.row_mask
        keys |= rows
        return keys

    def take(self, queries: np.ndarray, rows: np.ndarray) -> Self:
        """Only these queries, and these of the gallery's rows."""
        kept = self.queries[queries]
        return replace(self, queries=kept, gallery=kept if self.leave_one_out else self.gallery[rows])

    def all_identical(self) -> bool:
        """Whether all distances are the same."""
        first = self.distances(np.arange(1))[0, 0]
        rows = (self.distances(np.array([query])) for query in range(len(self.queries)))
        return len(self.gallery) > 1 and all((row == first).all() for row in rows)


@dataclass(frozen=True)
class MetricDistances(PairwiseDistances):
    """Cosine or Euclidean distances between rounded embeddings."""

    metric: Metric
    query_half_norms: np.ndarray
    gallery_half_norms: np.ndarray
    scale: float  # a length here, times this, is a length in the caller's units
    gpu: Any  # the CUDA device that the embeddings came from, or None

    @classmethod
    def of(cls, embeddings: Any, gallery: Any, metric: Metric) -> Self:
        require_choice("metric", metric, get_args(Metric))
        sides = as_queries_and_gallery(embeddings, gallery)
        if metric == "cosine":
            scale, rounded = 1.0, [_round_for_cosine(matrix, name) for name, matrix in sides.items()]
        else:
            scale, rounded = _round_for_euclidean(list(sides.values()))
        gpu = gpu_of(embeddings) or gpu_of(gallery)
        return cls(rounded[0][0], rounded[-1][0], metric, rounded[0][1], rounded[-1][1], scale, gpu)

    def take(self, queries: np.ndarray, rows: np.ndarray) -> Self:
        taken = super().take(queries, rows)
        return replace(
            taken,
            query_half_norms=self.query_half_norms[queries],
            gallery_half_norms=self.gallery_half_norms[rows],
        )

    def all_identical(self) -> bool:
        return all(np.array_equal(row, self.queries[0]) for row in chain(self.queries, self.gallery))

    def distances(self, queries: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        left = -self.queries[queries].astype(np.float64)
        out = np.empty((len(queries), len(self.gallery if rows is None else rows)))
        for part in blocks(out.shape[1], 4 * _CACHE_BLOCK // max(left.shape)):
            chosen = part if rows is None else rows[part]
            tile = left @ self.gallery[chosen].astype(np.float64).T
            tile += self.query_half_norms[queries, None]
            tile += self.gallery_half_norms[chosen]
            np.maximum(tile, 0, out=out[:, part])
        return out

    def pair_distances(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Exact distances from queries[i] to the gallery's rows[i]."""
        dots = np.empty(len(queries))
        for part in blocks(len(queries), _CACHE_BLOCK // self.gallery.shape[1]):
            dots[part] = np.vecdot(self.queries[queries[part]], self.gallery[rows[part]], dtype=np.float64)
        return np.maximum(self.query_half_norms[queries] - dots + self.gallery_half_norms[rows], 0)

    def error_bound(self, queries: np.ndarray, distances: np.ndarray) -> np.ndarray | float:
        """A bound on the error of `distances` from `queries` that were computed in float32."""
        if self.metric == "cosine":
            return self._rounding
        return self.error_bound_for_norms(self.query_half_norms[queries], distances)

    def error_bound_for_norms(self, half_norms: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """The same bound from the queries' `half_norms`, for gallery rows of any length."""
        # The error is at most rounding × (h_q + h_g), and h_g ≤ 2 (h_q + distance). The last term covers
        # underflow.
        return self._rounding * (3 * half_norms + 2 * distances + 2.0**-100)

    @property
    def _rounding(self) -> float:
        return (self.gallery.shape[1] + 16) * 2.0**-24

    def scores(self, distances: np.ndarray) -> np.ndarray:
        """`distances` in the caller's terms: cosine similarities, or Euclidean distances."""
        if self.metric == "cosine":
            return np.maximum(1 - distances, -1)
        return np.sqrt(2 * distances) * self.scale


def sorted_sample(matrix: np.ndarray) -> np.ndarray:
    """Up to 256 evenly spaced rows, with each column sorted: its quantiles."""
    return np.sort(matrix[:: 1 + len(matrix) // 256].astype(np.float64), axis=0)


def _max_abs(matrix: np.ndarray) -> np.ndarray:
    return np.maximum(matrix.max(axis=1).astype(np.float64), -matrix.min(axis=1).astype(np.float64))


def _round_for_cosine(matrix: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    maxima = _max_abs(matrix)
    advice = "It has no direction: remove it, or use the Euclidean metric."
    refuse_rows(maxima == 0, f"of the {name} is all zeros", advice)
    out = np.empty(matrix.shape, np.float32)

    def work(part: slice) -> None:
        block = np.divide(matrix[part], maxima[part, None], order="C")  # so that the squares cannot overflow
        block *= 2.0**_PRECISION_BITS / np.sqrt(np.einsum("ij,ij->i", block, block))[:, None]
        out[part] = np.rint(block, out=block)
        out[part] *= 2.0**-_PRECISION_BITS

    in_threads(work, blocks(len(matrix), 2 * _CACHE_BLOCK // matrix.shape[1]))
    return out, np.full(len(matrix), 0.5)


def _round_for_euclidean(sides: list[np.ndarray]) -> tuple[float, list[tuple[np.ndarray, np.ndarray]]]:
    origin = _origin(sides[-1])
    scale = float(np.ldexp(0.5, np.frexp(max(_max_abs(matrix).max() for matrix in sides))[1]))
    rounded = []
    for matrix in sides:
        out, half_norms = np.empty(matrix.shape, np.float32), np.empty(len(matrix))
        for part in blocks(len(matrix), _CACHE_BLOCK // matrix.shape[1]):
            block = np.divide(matrix[part], scale, dtype=np.float64, order="C") - origin / scale
            lengths = np.sqrt(np.einsum("ij,ij->i", block, block))
            steps = np.ldexp(1.0, np.frexp(lengths)[1] - _PRECISION_BITS)[:, None]
            out[part] = np.rint(block / steps) * steps
            half_norms[part] = np.vecdot(out[part], out[part], dtype=np.float64) / 2
        rounded.append((out, half_norms))
    return scale, rounded


def _origin(gallery: np.ndarray) -> np.ndarray:
    """A point amid the data if they lie far from zero, where rounding would swallow their differences.

    Its coordinates are values from the data, so that whole numbers stay whole and their ties exact.
    """
    sample = sorted_sample(gallery)
    low, middle, high = sample[[len(sample) // 20, len(sample) // 2, -1 - len(sample) // 20]]
    return np.where(np.abs(middle) > high - low, middle, 0.0)
