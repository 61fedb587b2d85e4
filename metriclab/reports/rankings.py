"""A run's retrieval task, and what a sample of its queries finds under the evaluator's rules."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from metriclab.data.cameras import JUNK
from metriclab.data.samples import Samples, balanced_subset, protocol_of
from metriclab.evaluation import RetrievalTask

_MIN_QUERIES = 200
_QUERIES_PER_CLASS = 10  # so that each class in the sample can be judged
_SORTING_COST = 200  # ranking a pair costs about as much as this many more dimensions


@dataclass(frozen=True)
class Rankings:
    """What a sample of queries retrieves. Every array has one entry for each, in random order."""

    queries: np.ndarray  # rows of the task's queries
    neighbours: np.ndarray  # queries × depth gallery rows, nearest first; -1 past the last
    map_at_r: np.ndarray

    @classmethod
    def of(cls, task: RetrievalTask, depth: int, multiplications: float) -> Self:
        """Rank as many of the scored queries as about `multiplications` multiplications allow."""
        size, width = task.gallery.shape
        scored = np.flatnonzero(task.relevant)
        count = max(_MIN_QUERIES, int(multiplications / size / (width + _SORTING_COST)))
        queries = np.random.default_rng(0).permutation(
            scored[balanced_subset(task.labels[scored], count, _QUERIES_PER_CLASS)]
        )
        return cls(queries, *task.rank(queries, depth))


def task_of(queries: Samples, gallery: Samples | None) -> RetrievalTask:
    """The task of ranking by cosine, as a search does. The samples' `vectors` are their embeddings."""
    return RetrievalTask(
        _normalised(queries),
        gallery=_normalised(gallery) if gallery else None,
        **protocol_of(queries, gallery),
    )


def without_junk(samples: Samples) -> Samples:
    """The rows that the evaluator ranks."""
    return samples if samples.cameras is None else samples.take(~np.isin(samples.labels, JUNK))


def _normalised(samples: Samples) -> np.ndarray:
    """Their vectors at length 1. A head of the user's own may give any length, even 0."""
    assert samples.vectors is not None
    vectors = samples.vectors + ~samples.vectors.any(axis=1, keepdims=True)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
