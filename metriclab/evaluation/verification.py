"""Verification: the true-accept rate at a false-accept rate (TAR@FAR), with one threshold for all pairs."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from threading import Lock

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks
from metriclab.evaluation.custom_distances import CustomDistances, sortable
from metriclab.evaluation.task import Task

_TILE = 512
_DIGIT = 2**16  # a float32 distance, read as an integer, has two such digits


def true_accept_rates(task: Task, fars: Sequence[float]) -> dict[str, float]:
    """The fraction of genuine pairs accepted by the loosest threshold that accepts `far` of the impostors.

    No pair is stored. One pass finds the threshold's high digit and a second its low one.
    """
    impostor, genuine = _histograms(task, lambda distances: distances // _DIGIT)
    if not impostor.any():
        raise InputError("A false-accept rate needs pairs with different labels, and there are none.")
    allowed = [int(Fraction(str(far)) * int(impostor.sum())) for far in fars]
    highs = impostor.cumsum().searchsorted(allowed, "right")

    # In the second pass each wanted high digit has a range of bins, and range 0 takes all the rest.
    ranges = np.zeros(_DIGIT, np.int32)
    ranges[highs] = np.arange(1, len(highs) + 1) * _DIGIT
    fine = _histograms(
        task, lambda distances: ranges[distances // _DIGIT] + distances % _DIGIT, len(highs) + 1
    )

    rates = {}
    for far, limit, high in zip(fars, allowed, highs, strict=True):
        fine_impostor, fine_genuine = fine[:, ranges[high] : ranges[high] + _DIGIT]
        low = fine_impostor.cumsum().searchsorted(limit - impostor[:high].sum(), "right")
        rates[f"tar@far={far}"] = float((genuine[:high].sum() + fine_genuine[:low].sum()) / genuine.sum())
    return rates


def _histograms(task: Task, bin_of: Callable[[np.ndarray], np.ndarray], ranges: int = 1) -> np.ndarray:
    """Counts by bin of the pairs with different labels (row 0) and with the same (row 1)."""
    pairwise, bins = task.pairwise, ranges * _DIGIT
    totals, lock = np.zeros(2 * bins, np.int64), Lock()
    custom = isinstance(pairwise, CustomDistances)  # may then be negative or asymmetric
    symmetric = pairwise.leave_one_out and not custom

    def work(part: slice) -> None:
        queries = np.arange(part.start, part.stop)
        gallery = np.arange(part.start if symmetric else 0, len(pairwise.gallery))
        for columns in blocks(len(gallery), 2 * _TILE):
            rows = gallery[columns]
            distances = pairwise.distances(queries, rows).astype(np.float32)
            positions = bin_of(sortable(distances) + np.int64(2**31) if custom else distances.view(np.int32))
            positions += (task.labels[part, None] == task.gallery_labels[rows]) * np.int32(bins)
            counted = ~task.groups.excludes(queries[:, None], rows)
            if symmetric:
                counted &= queries[:, None] < rows
            counts = np.bincount(positions[counted], minlength=len(totals))
            with lock:
                totals[:] += counts

    pairwise.in_blocks(work, blocks(len(pairwise.queries), _TILE))
    return totals.reshape(2, bins)
