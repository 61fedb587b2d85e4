"""A measured share with its interval, and a confidence fitted to similarities."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

_Z = 1.96


@dataclass(frozen=True)
class Rate:
    """The share of some `photos`, with its 95% interval."""

    value: float
    low: float
    high: float
    photos: int

    @classmethod
    def of(cls, events: np.ndarray, classes: np.ndarray | None = None) -> Self:
        """Wilson's interval. The photos of a class tend to fare alike, and then count for fewer."""
        share, count = float(events.mean()), float(len(events))
        if classes is not None and 0 < share < 1:
            residuals = np.bincount(np.unique(classes, return_inverse=True)[1], events - share)
            variance = (residuals**2).sum() / count**2 * len(residuals) / max(len(residuals) - 1, 1)
            count = min(count, share * (1 - share) / max(variance, 1e-12))
        centre, total = count * share + _Z**2 / 2, count + _Z**2
        half = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4)
        return cls(share, max((centre - half) / total, 0), min((centre + half) / total, 1), len(events))

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%}) of {self.photos:,}"


def fit_confidence(similarities: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """Platt scaling: the slope and offset of the logistic curve that gives the chance of being `right`."""
    x = -np.log(1.001 - similarities.astype(np.float64).clip(max=1))
    inputs, line = np.column_stack([x - x.mean(), np.ones(len(x))]), np.zeros(2)
    target = np.where(right, (right.sum() + 1) / (right.sum() + 2), 1 / ((~right).sum() + 2))
    for _ in range(30):  # Newton's method
        chance = (1 + np.tanh(inputs @ line / 2)) / 2
        curvature = (inputs.T * chance * (1 - chance)) @ inputs + 1e-6 * np.eye(2)
        line -= np.linalg.solve(curvature, inputs.T @ (chance - target))
    if line[0] < 0:  # nearer is never worse
        return 0.0, math.log(target.mean() / (1 - target.mean()))
    return float(line[0]), float(line[1] - line[0] * x.mean())


def confidence_of(similarity: float, slope: float, offset: float) -> float:
    return (1 + math.tanh((offset - slope * math.log(1.001 - min(similarity, 1))) / 2)) / 2
