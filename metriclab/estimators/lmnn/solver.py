"""One pass of LMNN: L-BFGS on a short list of candidate impostors, which full searches check and renew.

The cost on a list is a lower bound on the true cost. After a round of steps, a full search tells how much
of the predicted gain was real. As in a trust region, a high gain ratio doubles the next round, a low one
halves it, and a round that raised the cost is backtracked. Only checked points are ever returned.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from metriclab.estimators.lmnn.distance_sample import DistanceSample
from metriclab.estimators.lmnn.impostors import Pairs
from metriclab.estimators.lmnn.lbfgs import LBFGS, Point
from metriclab.estimators.lmnn.objective import Objective

# Steps between searches. A warm start moves less, so its first list lasts longer.
FIRST_ROUND, FIRST_WARM_ROUND, MAX_ROUND = 2, 10, 32
MAX_BACKTRACKS = 10
# At a kink one step can gain little and the next a lot, so convergence is judged over several.
PATIENCE = 5


@dataclass(frozen=True)
class Solver:
    """Minimises `objective` over the map in `rows @ map`. `report` gets the iteration, cost and list size."""

    rows: np.ndarray
    objective: Objective
    seed: int
    report: Callable[[int, float, int], None]

    def solve(self, start: np.ndarray, max_iter: int, tol: float, warm: bool) -> tuple[np.ndarray, int]:
        """The best map found, and the number of iterations spent."""
        optimizer, iterations, length = LBFGS(), 0, FIRST_WARM_ROUND if warm else FIRST_ROUND
        best, candidates = self._check(start)
        self.report(0, best.cost, len(candidates))
        costs, stalled = [best.cost], False
        while iterations < max_iter and not stalled:
            point = best
            for _ in range(min(length, max_iter - iterations)):
                iterations += 1
                following = optimizer.step(partial(self._cost, candidates), point)
                if following is None:
                    break
                point = following
                costs.append(point.cost)
                if _has_stalled(costs, tol):
                    break
            if point is best:
                break

            reached, candidates = self._check(point.position)
            gain_ratio = (best.cost - reached.cost) / (best.cost - point.cost)
            if gain_ratio > 0.75:
                length = min(2 * length, MAX_ROUND)
            elif gain_ratio < 0.25:
                length = max(length // 2, 1)
            if reached.cost - point.cost > tol * point.cost:
                costs.clear()  # The list missed impostors, so its costs say nothing of convergence.
            stalled = _has_stalled(costs, tol)

            for _ in range(MAX_BACKTRACKS):
                if reached.cost < best.cost:
                    break
                reached, candidates = self._check((best.position + reached.position) / 2)
            if not reached.cost < best.cost:
                break
            best = reached
            self.report(iterations, best.cost, len(candidates))
        return best.position, iterations

    def _cost(self, candidates: Pairs, position: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
        return self._cost_at(candidates, self.objective.workers.product(self.rows, position))

    def _cost_at(self, candidates: Pairs, points: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
        at = self.objective.evaluate(points, candidates)
        return at.cost, lambda: self.objective.workers.product(self.rows.T, self.objective.gradient(at))

    def _check(self, position: np.ndarray) -> tuple[Point, Pairs]:
        """The true cost and gradient at `position`, and a new list."""
        objective = self.objective
        points = objective.workers.product(self.rows, position)
        padding = DistanceSample(points, objective).affordable_padding()
        candidates = objective.search(points, padding).collect(self.seed, objective.workers)
        cost, gradient = self._cost_at(candidates, points)
        return Point(position, cost, gradient()), candidates


def _has_stalled(costs: list[float], tol: float) -> bool:
    return len(costs) > PATIENCE and costs[-1 - PATIENCE] - costs[-1] <= tol * costs[-1]
