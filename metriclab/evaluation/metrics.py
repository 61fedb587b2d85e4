"""The retrieval metrics, from the ranks of a query's positives: the gallery rows that have its label."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Hits:
    """The positives found for a block of queries, listed query by query and then by rank."""

    relevant: np.ndarray  # for each query: R, the number of positives that exist
    query_index: np.ndarray  # for each hit: its query's position in the block
    rank: np.ndarray  # for each hit: its position in the ranking, from 1

    @cached_property
    def starts(self) -> np.ndarray:
        return self.query_index.searchsorted(np.arange(len(self.relevant)))

    @cached_property
    def precision(self) -> np.ndarray:
        """For each hit: the fraction of positives down to its rank."""
        return (np.arange(1, len(self.rank) + 1) - self.starts[self.query_index]) / self.rank

    @cached_property
    def within_r(self) -> np.ndarray:
        return self.rank <= self.relevant[self.query_index]

    def total(self, values: np.ndarray) -> np.ndarray:
        """For each query: the sum of `values` over its hits."""
        return np.bincount(self.query_index, values, len(self.relevant))

    def in_top(self, k: int) -> np.ndarray:
        return np.bincount(self.query_index[self.rank <= k], minlength=len(self.relevant))


def recall_at(hits: Hits, k: int) -> np.ndarray:
    """1 if any of the top K is a positive, else 0."""
    return np.minimum(hits.in_top(k), 1.0)


def precision_at(hits: Hits, k: int) -> np.ndarray:
    """The number of positives in the top K, divided by K."""
    return hits.in_top(k) / k


def r_precision(hits: Hits) -> np.ndarray:
    """The fraction of the top R that are positives."""
    return hits.total(hits.within_r) / hits.relevant


def map_at_r(hits: Hits) -> np.ndarray:
    """The sum of the precision at each positive in the top R, divided by R."""
    return hits.total(hits.precision * hits.within_r) / hits.relevant


def average_precision(hits: Hits) -> np.ndarray:
    """The mean of the precision at every positive. Needs the whole ranking."""
    return hits.total(hits.precision) / hits.relevant


def reciprocal_rank(hits: Hits) -> np.ndarray:
    """1 / the rank of the first positive. Needs the whole ranking."""
    return 1 / hits.rank[hits.starts]


WHOLE_RANKING = {"map": average_precision, "mrr": reciprocal_rank}


def score(hits: Hits, ks: Sequence[int], extras: Sequence[str]) -> dict[str, np.ndarray]:
    """Each metric's value for each query."""
    return {
        **{f"recall@{k}": recall_at(hits, k) for k in ks},
        **{f"precision@{k}": precision_at(hits, k) for k in ks},
        "r_precision": r_precision(hits),
        "map@r": map_at_r(hits),
        **{name: metric(hits) for name, metric in WHOLE_RANKING.items() if name in extras},
    }
