"""Estimates the map's first scale and the impostor search's padding from a sample of the distances.

A row's *radius* is the squared distance within which a row of another class is an impostor. The search
looks a factor 1 + *padding* beyond it, so that its list of candidates stays valid for several steps.
"""

import numpy as np

from metriclab.estimators.lmnn.objective import Objective

ANCHORS, OTHERS = 128, 2048
MIN_PADDING, MAX_PADDING = 0.02, 0.2
# The padding may add this many candidates for each impostor, and this many for each row.
EXTRA_PER_IMPOSTOR, EXTRA_PER_ROW = 2, 20


class DistanceSample:
    """Distances from evenly spaced anchors to evenly spaced rows of other classes."""

    def __init__(self, points: np.ndarray, objective: Objective) -> None:
        self.objective = objective
        self.anchors, others = (
            np.linspace(0, len(points) - 1, min(count, len(points))).astype(int)
            for count in (ANCHORS, OTHERS)
        )
        self.rows_per_other = len(points) / len(others)
        left, right = points[self.anchors], points[others]
        self.distances = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
        self.mean_distance = float(self.distances.mean())
        self.distances[objective.class_ends[self.anchors, None] == objective.class_ends[others]] = np.inf
        self.pull = objective.target_distances(points)

    def best_scale(self) -> float:
        """The factor on the map that gives the least cost, with distances right to within a factor 2."""
        if self.mean_distance <= 0:
            return 1.0
        mu, has_target = self.objective.mu, self.objective.has_target
        pull = np.full(has_target.shape, -np.inf)
        pull[has_target] = self.pull
        gaps = (self.distances[:, None, :] - pull[self.anchors, :, None]).ravel()
        total_pull = self.pull.sum() * len(self.anchors) / len(pull)

        # The cost is convex in the distances' scale, so it falls until it first rises.
        scale, least = 0.5 / self.mean_distance, np.inf
        for _ in range(24):
            gaps = gaps[gaps < 0.5 / scale]
            push = (1 - 2 * scale * gaps).sum() * self.rows_per_other
            cost = (1 - mu) * 2 * scale * total_pull + mu * push
            if cost >= least:
                break
            scale, least = 2 * scale, cost
        return scale**0.5

    def affordable_padding(self) -> float:
        """How far past the margin to look. In many dimensions a little padding adds many candidates."""
        _, radius = self.objective.margins(self.pull)
        anchoring = radius[self.anchors] > 0
        ratios = (self.distances[anchoring] / radius[self.anchors][anchoring, None]).ravel()
        ratios = np.sort(ratios[ratios < 1 + MAX_PADDING])
        impostors = np.searchsorted(ratios, 1)
        capacity = (1 + EXTRA_PER_IMPOSTOR) * impostors + EXTRA_PER_ROW * ANCHORS / self.rows_per_other
        if capacity >= len(ratios):
            return MAX_PADDING
        return max(float(ratios[int(capacity)]) - 1, MIN_PADDING)
