"""Student's 95% intervals: over the seeds of a method, and over the test classes of one run."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from metriclab.evaluation import QueryScores


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval.

    Attributes:
        mean: The mean of the values.
        margin: Half the width of Student's 95% interval, or None for a single value.
    """

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        if len(values) == 1:
            return cls(values[0], None)
        error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
        return cls(statistics.fmean(values), float(stdtrit(len(values) - 1, 0.975)) * error)

    @property
    def verdict(self) -> str:
        """What a difference with an interval says."""
        if abs(self.mean) <= (self.margin or 0):
            return "within noise"
        return "worse" if self.mean < 0 else "better"


def over_classes(ours: QueryScores, baseline: QueryScores) -> dict[str, Any] | None:
    """The margins of each mean over queries, and of its gain on the baseline. None for a single class.

    Queries of one class are not independent, so the standard error is clustered by class. A bootstrap of the
    classes would be too narrow where they are few, which is where the interval matters most.
    """
    scored = ours.relevant > 0
    _, labels, sizes = np.unique(ours.labels[scored], return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return None

    def margin(values: np.ndarray) -> float | None:
        residuals = values[scored] - values[scored].mean()
        return Estimate.of((np.bincount(labels, residuals) / sizes.mean()).tolist()).margin

    return {
        "classes": len(sizes),
        "test": {name: margin(values) for name, values in ours.scores.items()},
        "gain": {name: margin(values - baseline.scores[name]) for name, values in ours.scores.items()},
    }
