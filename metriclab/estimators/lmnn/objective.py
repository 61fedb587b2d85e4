"""The LMNN cost and its gradient, over a list of candidate impostors.

With z the mapped rows, d(i,j) = |z_i − z_j|², j over i's targets and l over the other classes:

    cost = (1 − μ) Σ d(i,j) + μ Σ max(0, 1 + d(i,j) − d(i,l))

Once the active hinges are known this is a weighted sum of distances, Σ w·d + a constant. Its gradient in z
is twice the weighted graph's Laplacian times z, so no triplet and no outer product is ever stored.
"""

from dataclasses import dataclass

import numpy as np

from metriclab.compiling import compiled
from metriclab.estimators.lmnn.impostors import ImpostorSearch, Pairs
from metriclab.estimators.workers import Workers, blocks

PAIRS_PER_TASK = 1 << 15


@dataclass(frozen=True)
class Evaluation:
    """The cost at `points`, and the weighted pairs whose distances add up to it."""

    cost: float
    points: np.ndarray
    pulled: Pairs
    pushed: list[Pairs]


class Objective:
    """The cost for fixed target neighbours. Rows are sorted by class, and row i's ends at `class_ends[i]`."""

    def __init__(self, targets: np.ndarray, class_ends: np.ndarray, mu: float, workers: Workers) -> None:
        self.class_ends, self.mu, self.workers = class_ends, mu, workers
        self.has_target = targets >= 0
        self.anchors = np.nonzero(self.has_target)[0].astype(np.int32)
        self.targets = targets[self.has_target]

    def target_distances(self, points: np.ndarray) -> np.ndarray:
        parts = self.workers.each(
            lambda part: _distances(points, self.anchors[part], self.targets[part]),
            blocks(len(self.anchors), PAIRS_PER_TASK),
        )
        return np.concatenate(parts)

    def margins(self, target_distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The N × k distances that impostors must keep (0 for a missing target), and each row's largest."""
        margins = np.zeros(self.has_target.shape)
        margins[self.has_target] = 1 + target_distances
        return margins, np.asfortranarray(margins).max(axis=1)

    def search(self, points: np.ndarray, padding: float) -> ImpostorSearch:
        """A search for every impostor, and for the pairs within a factor 1 + `padding` of becoming one."""
        _, radius = self.margins(self.target_distances(points))
        return ImpostorSearch(points, self.class_ends, radius * (1 + padding))

    def evaluate(self, points: np.ndarray, candidates: Pairs) -> Evaluation:
        pull = self.target_distances(points)
        margins, radius = self.margins(pull)

        def push(part: slice) -> tuple[float, np.ndarray, Pairs]:
            return _push(points, candidates[part], margins, radius)

        size = max(PAIRS_PER_TASK, -(-len(candidates) // 16))
        parts = self.workers.each(push, blocks(max(len(candidates), 1), size))
        hinges, counts, pushed = zip(*parts, strict=True)
        weight = 1 - self.mu + self.mu * np.sum(counts, axis=0)[self.has_target]
        return Evaluation(
            cost=float((1 - self.mu) * pull.sum() + self.mu * sum(hinges)),
            points=points,
            pulled=Pairs(self.anchors, self.targets, weight.astype(np.float32)),
            pushed=list(pushed),
        )

    def gradient(self, at: Evaluation) -> np.ndarray:
        """The gradient with respect to the mapped rows."""
        out = np.zeros_like(at.points)
        terms = [(at.pulled, 2.0)] + [(pairs, -2.0 * self.mu) for pairs in at.pushed]

        def accumulate(rows: slice) -> None:
            for pairs, factor in terms:
                _add_laplacian(
                    at.points, pairs.first, pairs.second, pairs.weight, factor, rows.start, rows.stop, out
                )

        # A row adds up its pairs in the same order however the rows are divided among threads.
        self.workers.each(accumulate, blocks(len(out), max(1024, -(-len(out) // self.workers.count))))
        return out

    def exact_cost(self, points: np.ndarray) -> float:
        """The cost over every impostor, however many there are."""
        pull = self.target_distances(points)
        margins, radius = self.margins(pull)
        search = ImpostorSearch(points, self.class_ends, radius)
        hinges = self.workers.each(
            lambda rows: sum(_push(points, pairs, margins, radius)[0] for pairs in search.stream(rows)),
            search.blocks,
        )
        return float((1 - self.mu) * pull.sum() + self.mu * sum(hinges))


def _push(
    points: np.ndarray, pairs: Pairs, margins: np.ndarray, radius: np.ndarray
) -> tuple[float, np.ndarray, Pairs]:
    """The hinges' sum, each target's count of active triplets, and the active pairs with their counts."""
    distances = _distances(points, pairs.first, pairs.second)
    counts = np.zeros_like(margins)
    active = Pairs(np.empty_like(pairs.first), np.empty_like(pairs.second), np.empty_like(pairs.weight))
    total, found = _hinges(
        distances,
        (pairs.first, pairs.second, pairs.weight),
        margins,
        radius,
        counts,
        (active.first, active.second, active.weight),
    )
    return total, counts, active[:found]


@compiled(fastmath=True)
def _distances(points: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    out = np.empty(len(first))
    for pair in range(len(first)):
        i, j = np.uint32(first[pair]), np.uint32(second[pair])
        total = points.dtype.type(0)
        for axis in range(points.shape[1]):
            difference = points[i, axis] - points[j, axis]
            total += difference * difference
        out[pair] = total
    return out


@compiled()
def _hinges(
    distances: np.ndarray,
    pairs: tuple[np.ndarray, ...],
    margins: np.ndarray,
    radius: np.ndarray,
    counts: np.ndarray,
    active: tuple[np.ndarray, ...],
) -> tuple[float, int]:
    first, second, weights = pairs
    total, found = 0.0, 0
    for pair in range(len(distances)):
        i, j, distance = np.uint32(first[pair]), np.uint32(second[pair]), distances[pair]
        if distance >= max(radius[i], radius[j]):
            continue
        weight, triplets = weights[pair], 0.0
        for anchor in (i, j):
            for target in range(margins.shape[1]):
                hinge = margins[anchor, target] - distance
                active_weight = weight * (hinge > 0)
                total += active_weight * hinge
                counts[anchor, target] += active_weight
                triplets += active_weight
        active[0][found], active[1][found], active[2][found] = i, j, triplets
        found += 1
    return total, found


@compiled()
def _add_laplacian(
    points: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    weights: np.ndarray,
    factor: float,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    for pair in range(len(first)):
        i, j = np.uint32(first[pair]), np.uint32(second[pair])
        weight = points.dtype.type(factor * weights[pair])
        for own, other in ((i, j), (j, i)):
            if start <= own < stop:
                for axis in range(points.shape[1]):
                    out[own, axis] += weight * (points[own, axis] - points[other, axis])
