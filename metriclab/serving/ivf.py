"""Builds the inverted file (IVF) of a large gallery: k-means, the number of lists to probe, and the recall.

It needs no FAISS, since the process that builds an index may have loaded torch.
"""

import math

import numpy as np

from metriclab.evaluation.blocks import blocks, in_threads
from metriclab.serving.neighbours import NEIGHBOURS, FlatIndex, IVFIndex, as_lists, exclude_self

EXACT_UP_TO = 50_000
RECALL = 0.98  # aimed at on one sample of queries; what an index states is measured on another
_QUERIES = 500  # in each sample
_FEWEST_PROBES = 8
_POINTS_PER_LIST, _ITERATIONS = 40, 8  # of k-means


def build_gallery(
    gallery: FlatIndex, exact_up_to: int, old: FlatIndex | IVFIndex | None
) -> tuple[FlatIndex | IVFIndex, np.ndarray]:
    """The gallery as it is to be searched, and for each of its rows the row that it was.

    The centroids of `old` serve again until the gallery has grown or shrunk about twofold.
    """
    if len(gallery) <= max(exact_up_to, 2 * _QUERIES):
        return gallery, np.arange(len(gallery))
    vectors, sample = gallery.vectors, np.random.default_rng(0).permutation(len(gallery))
    count = min(2 * math.isqrt(len(vectors)), len(vectors) // _POINTS_PER_LIST)
    if isinstance(old, IVFIndex) and old.codec is gallery.codec and 0.7 < len(old.centroids) / count < 1.4:
        centroids = old.centroids
    else:
        centroids = _k_means(vectors[sample[-count * _POINTS_PER_LIST :]], count)
    assignments = _assign(vectors, centroids)

    # A true neighbour is found when its list is among the query's first `probes`.
    queries = sample[: 2 * _QUERIES]
    ranks = (-(vectors[queries] @ centroids.T)).argsort(axis=1).argsort(axis=1)
    nearest = exclude_self(gallery.search(vectors[queries], NEIGHBOURS + 1), queries)[1]
    tuning, checking = np.split(np.take_along_axis(ranks, assignments[nearest], axis=1), 2)
    probes = max(int(np.quantile(tuning, RECALL, method="higher")) + 1, _FEWEST_PROBES)

    order = assignments.argsort(kind="stable")
    starts = assignments[order].searchsorted(np.arange(len(centroids) + 1))
    lists = as_lists(gallery.codes, order, starts, gallery.codec)
    return IVFIndex(gallery.codec, lists, starts, centroids, probes, float((checking < probes).mean())), order


def _k_means(points: np.ndarray, count: int) -> np.ndarray:
    centroids = points[:count]
    for _ in range(_ITERATIONS):
        sums = 1e-6 * centroids  # so that an empty cluster keeps its centroid
        np.add.at(sums, _assign(points, centroids), points)
        centroids = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-30)
    return centroids


def _assign(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    parts = blocks(len(vectors), 2048)
    return np.concatenate(in_threads(lambda part: (vectors[part] @ centroids.T).argmax(axis=1), parts))
