"""Divides a large gallery into cells, chooses how many a query scans, and measures the recall.

It needs no FAISS, since the process that builds an index may have loaded torch.
"""

import math

import numpy as np

from metriclab.evaluation.blocks import blocks, in_threads
from metriclab.serving.neighbours import NEIGHBOURS, Flat, Inverted, as_lists, without_own

EXACT_UP_TO = 50_000
RECALL = 0.98  # aimed at on one sample of queries; what an index states is measured on another
_QUERIES = 500  # in each sample
_FEWEST_PROBES = 8
_POINTS_A_CELL, _ROUNDS = 40, 8  # of k-means


def arranged(
    gallery: Flat, exact_up_to: int, old: Flat | Inverted | None
) -> tuple[Flat | Inverted, np.ndarray]:
    """The gallery as it is to be searched, and for each of its rows the row that it was.

    The centres of `old` serve again until the gallery has grown or shrunk about twofold.
    """
    if len(gallery) <= max(exact_up_to, 2 * _QUERIES):
        return gallery, np.arange(len(gallery))
    vectors, sample = gallery.vectors, np.random.default_rng(0).permutation(len(gallery))
    count = min(2 * math.isqrt(len(vectors)), len(vectors) // _POINTS_A_CELL)
    if isinstance(old, Inverted) and old.codec is gallery.codec and 0.7 < len(old.centres) / count < 1.4:
        centres = old.centres
    else:
        centres = _k_means(vectors[sample[-count * _POINTS_A_CELL :]], count)
    homes = _homes(vectors, centres)

    # A true neighbour is found when its cell is among the query's first `probes`.
    queries = sample[: 2 * _QUERIES]
    places = (-(vectors[queries] @ centres.T)).argsort(axis=1).argsort(axis=1)
    nearest = without_own(gallery.search(vectors[queries], NEIGHBOURS + 1), queries)[1]
    tuning, checking = np.split(np.take_along_axis(places, homes[nearest], axis=1), 2)
    probes = max(int(np.quantile(tuning, RECALL, method="higher")) + 1, _FEWEST_PROBES)

    order = homes.argsort(kind="stable")
    starts = homes[order].searchsorted(np.arange(len(centres) + 1))
    lists = as_lists(gallery.codes, order, starts, gallery.codec)
    return Inverted(gallery.codec, lists, starts, centres, probes, float((checking < probes).mean())), order


def _k_means(points: np.ndarray, count: int) -> np.ndarray:
    centres = points[:count]
    for _ in range(_ROUNDS):
        sums = 1e-6 * centres  # so that an empty cell keeps its centre
        np.add.at(sums, _homes(points, centres), points)
        centres = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-30)
    return centres


def _homes(vectors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    parts = blocks(len(vectors), 2048)
    return np.concatenate(in_threads(lambda part: (vectors[part] @ centres.T).argmax(axis=1), parts))
