"""Re-ranking by k-reciprocal encoding or query expansion. Neither reads a label, group or camera.

Each method returns new distances between the same queries and gallery rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from metriclab.evaluation.blocks import blocks
from metriclab.evaluation.custom_distances import CustomDistances
from metriclab.evaluation.distances import MetricDistances, PairwiseDistances
from metriclab.evaluation.knn_graph import CombinedDistances, KnnGraph, combine

Rerank = Literal["k_reciprocal", "query_expansion"]

_CACHE_BLOCK = 2**17  # pairs


@dataclass(frozen=True)
class RerankedDistances(PairwiseDistances):
    """Distances of at least 0, computed for a block of queries against the whole gallery."""

    from_queries: Callable[[np.ndarray], np.ndarray]
    combined: CombinedDistances

    def distances(self, queries: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        return self.from_queries(queries)[:, slice(None) if rows is None else rows]

    @property
    def threadsafe(self) -> bool:
        return self.combined.threadsafe


def k_reciprocal(
    pairwise: MetricDistances | CustomDistances, k1: int = 20, k2: int = 6, lambda_value: float = 0.3
) -> PairwiseDistances:
    """k-reciprocal encoding (Zhong, Zheng, Cao and Li, 2017), in the form of the authors' code.

    Let d be a row's squared distances, divided by its largest. Two rows are reciprocal if each is among the
    other's `k1` nearest. A row's set holds its reciprocal rows, and their own at half of `k1` where over two
    thirds of those are among the first. Its code is exp(−d) on that set, scaled to a sum of 1, and then
    averaged over its `k2` nearest rows. The result is λ d + (1 − λ) × the Jaccard distance of two codes.
    """
    combined = combine(pairwise)
    size = len(combined.gallery)
    graph, rows = KnnGraph.of(combined, max(k1 + 1, k2)), np.arange(size - len(pairwise.gallery), size)
    near, half = (_adjacency(graph.rows[:, : k + 1]) for k in (k1, round(k1 / 2)))
    near, half = near.multiply(near.T), half.multiply(half.T)
    shared = (near @ half.T).multiply(near).tocsr()
    shared.data = 1.0 * (3 * shared.data > 2 * half.sum(axis=1)[shared.indices])
    codes = (near + shared @ half).tocsr()
    query_indices = _row_indices(codes)
    weights = np.exp(-combined.pair_distances(query_indices, codes.indices) / graph.farthest[query_indices])
    codes.data = weights / np.bincount(query_indices, weights)[query_indices]
    codes = _adjacency(graph.rows[:, :k2]) @ codes / min(k2, size)
    inverted_index = codes[rows].T.tocsr()  # for each entry of a code, the gallery rows that have it

    def from_queries(queries: np.ndarray) -> np.ndarray:
        distances = combined.distances(queries, rows)
        for chunk in blocks(len(queries), _CACHE_BLOCK // len(rows)):
            overlap = _intersection(codes[queries[chunk]], inverted_index)
            scale = lambda_value / graph.farthest[queries[chunk], None]
            distances[chunk] = distances[chunk] * scale if lambda_value else 0  # 0 × infinity is NaN
            # 1 − s / (2 − s), which rounding must not take below 0
            distances[chunk] += (1 - lambda_value) * np.maximum(2 - 2 / (2 - overlap), 0)
        return distances

    return RerankedDistances(pairwise.queries, pairwise.gallery, from_queries, combined)


def query_expansion(
    pairwise: MetricDistances | CustomDistances, qe_k: int = 10, qe_alpha: float = 3
) -> PairwiseDistances:
    """α-weighted query expansion (Radenović, Tolias and Chum, 2018), of the gallery's rows too.

    Each row becomes the mean of itself and its `qe_k` nearest other gallery rows, weighted by their
    similarity to the power `qe_alpha`. That is the cosine, or else 1 − the squared distance over the largest.
    """
    combined, count = combine(pairwise), len(pairwise.queries)
    size, first = len(combined.gallery), len(combined.gallery) - len(pairwise.gallery)
    graph = KnnGraph.of(combined, qe_k + 1, first)
    cosine = isinstance(pairwise, MetricDistances) and pairwise.metric == "cosine"
    similarities = 1 - graph.distances / (1 if cosine else graph.farthest[:, None])
    members = np.c_[np.arange(size), graph.rows]
    weights = np.c_[np.ones(size), np.maximum(similarities, 0) ** qe_alpha]
    weights[first:, 1] = weights[:first, qe_k + 1 :] = 0  # a gallery row's list began with itself
    weights /= weights.sum(axis=1, keepdims=True)
    mixes = _adjacency(members, weights)
    mixes.eliminate_zeros()
    if isinstance(pairwise, MetricDistances):
        means = mixes.astype(np.float32) @ combined.gallery
        return replace(
            MetricDistances.of(means[:count], means[first:] if first else None, pairwise.metric),
            gpu=pairwise.gpu,
        )

    # Without vectors: for squared distances D, those between two means are aDb − ½ aDa − ½ bDb.
    mixes = mixes[first:]
    pairs = (mixes.T @ mixes).tocsr()
    pairs.data = np.nan_to_num(combined.pair_distances(_row_indices(pairs), pairs.indices), posinf=0)
    self_terms = (mixes @ pairs).multiply(mixes).sum(axis=1) / 2

    def from_queries(queries: np.ndarray) -> np.ndarray:
        total = np.zeros((len(queries), size))
        for member, weight in zip(members[queries].T, weights[queries].T[..., None], strict=True):
            total += weight * np.where(weight > 0, combined.distances(member), 0)
        distances = np.ascontiguousarray(total @ mixes.T) - self_terms
        return distances - distances.min(axis=1, keepdims=True, initial=0)  # in place of ½ aDa

    return RerankedDistances(pairwise.queries, pairwise.gallery, from_queries, combined)


METHODS: dict[str, tuple[Callable[..., PairwiseDistances], tuple[str, ...]]] = {
    "k_reciprocal": (k_reciprocal, ("k1", "k2", "lambda_value")),
    "query_expansion": (query_expansion, ("qe_k", "qe_alpha")),
}
RERANK_SETTINGS = ("rerank", *(name for _, names in METHODS.values() for name in names))
"""The names of the `Evaluator` settings that choose and configure re-ranking."""


def _adjacency(rows: np.ndarray, weights: np.ndarray | None = None) -> Any:
    """A square sparse matrix with `weights`, or ones, in the columns that each entry of `rows` lists."""
    from scipy.sparse import csr_array

    values = np.ones(rows.size) if weights is None else weights.flatten()
    starts = np.arange(len(rows) + 1) * rows.shape[1]
    return csr_array((values, rows.flatten(), starts), (len(rows), len(rows)))


def _row_indices(matrix: Any) -> np.ndarray:
    """The row of each value that a sparse matrix stores."""
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))


def _intersection(codes: Any, inverted_index: Any) -> np.ndarray:
    """The sum of the smaller entries, for each of `codes` and each gallery row's code."""
    from scipy.sparse import csr_array

    matches = inverted_index[codes.indices]
    smaller = np.minimum(matches.data, codes.data.repeat(np.diff(matches.indptr)))
    shape = codes.shape[0], inverted_index.shape[1]
    return csr_array(
        (smaller, matches.indices, matches.indptr[codes.indptr]), shape
    ).toarray()  # adds up repeats
