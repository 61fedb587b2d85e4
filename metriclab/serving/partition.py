"""Divide a large gallery into cells, choose how many a query scans, and measure the recall."""

import math

import numpy as np

from metriclab.evaluation.blocks import blocks, in_threads
from metriclab.serving.cells import Cells

EXACT_UP_TO = 50_000
RECALL = 0.98  # aimed at on one sample of queries; what an index states is measured on another
NEIGHBOURS = 10
_QUERIES = 500  # in each sample
_FEWEST_PROBES = 8
_POINTS_A_CELL, _ROUNDS = 40, 8  # of k-means


def partition(
    vectors: np.ndarray, exact_up_to: int = EXACT_UP_TO, old: Cells | None = None
) -> tuple[Cells, np.ndarray]:
    """The cells, and for each of their rows its row in `vectors`.

    The centres of `old` serve again until the gallery has grown or shrunk about twofold.
    """
    if len(vectors) <= max(exact_up_to, 2 * _QUERIES):
        return Cells.exact(vectors), np.arange(len(vectors))
    random = np.random.default_rng(0)
    count = min(2 * math.isqrt(len(vectors)), len(vectors) // _POINTS_A_CELL)
    sample = random.permutation(len(vectors))
    if old is not None and 0.7 < len(old.centres) / count < 1.4:
        centres = old.centres
    else:
        centres = _k_means(vectors[sample[-count * _POINTS_A_CELL :]], count)
    parts = blocks(len(vectors), 2048)
    homes = np.concatenate(in_threads(lambda part: (vectors[part] @ centres.T).argmax(axis=1), parts))

    # A true neighbour is found when its cell is among the query's first `probes`.
    queries = sample[: 2 * _QUERIES]
    places = (-(vectors[queries] @ centres.T)).argsort(axis=1).argsort(axis=1)
    tuning, checking = np.split(np.take_along_axis(places, homes[_neighbours(vectors, queries)], axis=1), 2)
    probes = max(int(np.quantile(tuning, RECALL, method="higher")) + 1, _FEWEST_PROBES)

    order = homes.argsort(kind="stable")
    starts = homes[order].searchsorted(np.arange(len(centres) + 1))
    return Cells(vectors[order], starts, centres, probes, float((checking < probes).mean())), order


def _k_means(points: np.ndarray, count: int) -> np.ndarray:
    import faiss

    means = faiss.Kmeans(points.shape[1], count, niter=_ROUNDS, spherical=True, seed=0)
    means.train(points)
    return np.asarray(means.centroids)


def _neighbours(vectors: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """The true nearest rows of some of the rows, without themselves."""
    found = Cells.exact(vectors).search(vectors[queries], NEIGHBOURS + 1)[1]
    return np.take_along_axis(found, others_first(found, queries), axis=1)[:, :-1]


def others_first(found: np.ndarray, own: np.ndarray) -> np.ndarray:
    """The order that moves each query's `own` row to the end of its list. A copy may come before it."""
    return (found == own[:, None]).argsort(axis=1, kind="stable")
