"""Verification: is this pair the same thing? One threshold for all pairs."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from threading import Lock

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks
from metriclab.evaluation.given import Given, sortable
from metriclab.evaluation.task import Task

_TILE = 512
_DIGIT = 2**16  # a float32 distance, read as an integer, has two such digits


def true_accept_rates(task: Task, fars: Sequence[float]) -> dict[str, float]:
    """The share of same-label pairs accepted by the loosest threshold that lets in `far` of the others.

    No pair is stored. One pass finds the threshold's high digit and a second its low one.
    """
    wrong, right = _histograms(task, lambda distances: distances // _DIGIT)
    if not wrong.any():
        raise InputError("A false-accept rate needs pairs with different labels, and there are none.")
    allowed = [int(Fraction(str(far)) * int(wrong.sum())) for far in fars]
    highs = wrong.cumsum().searchsorted(allowed, "right")

    # In the second pass each wanted high digit has a range of bins, and range 0 takes all the rest.
    ranges = np.zeros(_DIGIT, np.int32)
    ranges[highs] = np.arange(1, len(highs) + 1) * _DIGIT
    fine = _histograms(
        task, lambda distances: ranges[distances // _DIGIT] + distances % _DIGIT, len(highs) + 1
    )

    rates = {}
    for far, limit, high in zip(fars, allowed, highs, strict=True):
        fine_wrong, fine_right = fine[:, ranges[high] : ranges[high] + _DIGIT]
        low = fine_wrong.cumsum().searchsorted(limit - wrong[:high].sum(), "right")
        rates[f"tar@far={far}"] = float((right[:high].sum() + fine_right[:low].sum()) / right.sum())
    return rates


def _histograms(task: Task, bin_of: Callable[[np.ndarray], np.ndarray], ranges: int = 1) -> np.ndarray:
    """Counts by bin of the pairs with different labels (row 0) and with the same (row 1)."""
    space, bins = task.space, ranges * _DIGIT
    totals, lock = np.zeros(2 * bins, np.int64), Lock()
    given = isinstance(space, Given)  # may then be negative or asymmetric
    halved = space.leave_one_out and not given

    def work(part: slice) -> None:
        queries = np.arange(part.start, part.stop)
        gallery = np.arange(part.start if halved else 0, len(space.gallery))
        for columns in blocks(len(gallery), 2 * _TILE):
            rows = gallery[columns]
            distances = space.distances(queries, rows).astype(np.float32)
            places = bin_of(sortable(distances) + np.int64(2**31) if given else distances.view(np.int32))
            places += (task.labels[part, None] == task.gallery_labels[rows]) * np.int32(bins)
            counted = ~task.groups.hides(queries[:, None], rows)
            if halved:
                counted &= queries[:, None] < rows
            counts = np.bincount(places[counted], minlength=len(totals))
            with lock:
                totals[:] += counts

    space.in_blocks(work, blocks(len(space.queries), _TILE))
    return totals.reshape(2, bins)
