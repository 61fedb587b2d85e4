"""Second rankings, made from each row's neighbours. They read no label, group or camera.

Each method returns a space in which the same queries search the same gallery rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from metriclab.evaluation.blocks import blocks
from metriclab.evaluation.given import Given
from metriclab.evaluation.pool import Lists, Pool, pooled
from metriclab.evaluation.space import Points, Space

Rerank = Literal["k_reciprocal", "query_expansion"]

_CACHED = 2**17  # pairs


@dataclass(frozen=True)
class Reranked(Points):
    """Distances of at least 0, computed for a block of queries against the whole gallery."""

    from_queries: Callable[[np.ndarray], np.ndarray]
    pool: Pool

    def distances(self, queries: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        return self.from_queries(queries)[:, slice(None) if rows is None else rows]

    @property
    def threadsafe(self) -> bool:
        return self.pool.threadsafe


def k_reciprocal(space: Space | Given, k1: int = 20, k2: int = 6, lambda_value: float = 0.3) -> Points:
    """k-reciprocal encoding (Zhong, Zheng, Cao and Li, 2017), in the form of the authors' code.

    Let d be a row's squared distances, divided by its largest. Two rows are reciprocal if each is among the
    other's `k1` nearest. A row's set holds its reciprocal rows, and their own at half of `k1` where over two
    thirds of those are among the first. Its code is exp(−d) on that set, scaled to a sum of 1, and then
    averaged over its `k2` nearest rows. The result is λ d + (1 − λ) × the Jaccard distance of two codes.
    """
    pool = pooled(space)
    size = len(pool.gallery)
    lists, rows = Lists.of(pool, max(k1 + 1, k2)), np.arange(size - len(space.gallery), size)
    near, half = (_links(lists.rows[:, : k + 1]) for k in (k1, round(k1 / 2)))
    near, half = near.multiply(near.T), half.multiply(half.T)
    shared = (near @ half.T).multiply(near).tocsr()
    shared.data = 1.0 * (3 * shared.data > 2 * half.sum(axis=1)[shared.indices])
    codes = (near + shared @ half).tocsr()
    owners = _owners(codes)
    weights = np.exp(-pool.pair_distances(owners, codes.indices) / lists.farthest[owners])
    codes.data = weights / np.bincount(owners, weights)[owners]
    codes = _links(lists.rows[:, :k2]) @ codes / min(k2, size)
    holders = codes[rows].T.tocsr()  # for each entry of a code, the gallery rows that have it

    def from_queries(queries: np.ndarray) -> np.ndarray:
        distances = pool.distances(queries, rows)
        for few in blocks(len(queries), _CACHED // len(rows)):
            overlap = _overlap(codes[queries[few]], holders)
            scale = lambda_value / lists.farthest[queries[few], None]
            distances[few] = distances[few] * scale if lambda_value else 0  # 0 × infinity is NaN
            # 1 − s / (2 − s), which rounding must not take below 0
            distances[few] += (1 - lambda_value) * np.maximum(2 - 2 / (2 - overlap), 0)
        return distances

    return Reranked(space.queries, space.gallery, from_queries, pool)


def query_expansion(space: Space | Given, qe_k: int = 10, qe_alpha: float = 3) -> Points:
    """α-weighted query expansion (Radenović, Tolias and Chum, 2018), of the gallery's rows too.

    Each row becomes the mean of itself and its `qe_k` nearest other gallery rows, weighted by their
    similarity to the power `qe_alpha`. That is the cosine, or else 1 − the squared distance over the largest.
    """
    pool, count = pooled(space), len(space.queries)
    size, first = len(pool.gallery), len(pool.gallery) - len(space.gallery)
    lists = Lists.of(pool, qe_k + 1, first)
    cosine = isinstance(space, Space) and space.metric == "cosine"
    similarities = 1 - lists.distances / (1 if cosine else lists.farthest[:, None])
    members = np.c_[np.arange(size), lists.rows]
    weights = np.c_[np.ones(size), np.maximum(similarities, 0) ** qe_alpha]
    weights[first:, 1] = weights[:first, qe_k + 1 :] = 0  # a gallery row's list began with itself
    weights /= weights.sum(axis=1, keepdims=True)
    mixes = _links(members, weights)
    mixes.eliminate_zeros()
    if isinstance(space, Space):
        means = mixes.astype(np.float32) @ pool.gallery
        return replace(Space.of(means[:count], means[first:] if first else None, space.metric), gpu=space.gpu)

    # Without vectors: for squared distances D, those between two means are aDb − ½ aDa − ½ bDb.
    mixes = mixes[first:]
    pairs = (mixes.T @ mixes).tocsr()
    pairs.data = np.nan_to_num(pool.pair_distances(_owners(pairs), pairs.indices), posinf=0)
    halves = (mixes @ pairs).multiply(mixes).sum(axis=1) / 2

    def from_queries(queries: np.ndarray) -> np.ndarray:
        total = np.zeros((len(queries), size))
        for member, weight in zip(members[queries].T, weights[queries].T[..., None], strict=True):
            total += weight * np.where(weight > 0, pool.distances(member), 0)
        distances = np.ascontiguousarray(total @ mixes.T) - halves
        return distances - distances.min(axis=1, keepdims=True, initial=0)  # in place of ½ aDa

    return Reranked(space.queries, space.gallery, from_queries, pool)


METHODS: dict[str, tuple[Callable[..., Points], tuple[str, ...]]] = {
    "k_reciprocal": (k_reciprocal, ("k1", "k2", "lambda_value")),
    "query_expansion": (query_expansion, ("qe_k", "qe_alpha")),
}


def _links(rows: np.ndarray, weights: np.ndarray | None = None) -> Any:
    """A square sparse matrix with `weights`, or ones, in the columns that each entry of `rows` lists."""
    from scipy.sparse import csr_array

    values = np.ones(rows.size) if weights is None else weights.flatten()
    starts = np.arange(len(rows) + 1) * rows.shape[1]
    return csr_array((values, rows.flatten(), starts), (len(rows), len(rows)))


def _owners(matrix: Any) -> np.ndarray:
    """The row of each value that a sparse matrix stores."""
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))


def _overlap(codes: Any, holders: Any) -> np.ndarray:
    """The sum of the smaller entries, for each of `codes` and each gallery row's code."""
    from scipy.sparse import csr_array

    met = holders[codes.indices]
    smaller = np.minimum(met.data, codes.data.repeat(np.diff(met.indptr)))
    shape = codes.shape[0], holders.shape[1]
    return csr_array((smaller, met.indices, met.indptr[codes.indptr]), shape).toarray()  # adds up repeats
