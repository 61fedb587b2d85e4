"""The chance that a match is right, fitted to similarities by Platt scaling."""

import math

import numpy as np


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
