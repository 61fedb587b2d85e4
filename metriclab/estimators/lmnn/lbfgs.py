"""L-BFGS one step at a time. Unlike SciPy's, it keeps its memory when the caller revises the objective."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MEMORY = 10
TRIALS = 25
SUFFICIENT_DECREASE, CURVATURE = 1e-4, 0.9
# With no curvature to go by, a step starts by moving this share of the position's length.
FIRST_STEP = 0.1


@dataclass(frozen=True)
class Point:
    position: np.ndarray
    cost: float
    gradient: np.ndarray


# From a position to its cost, and a function for its gradient, which a refused step never needs.
Function = Callable[[np.ndarray], tuple[float, Callable[[], np.ndarray]]]


class LBFGS:
    def __init__(self) -> None:
        self.memory: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=MEMORY)

    def step(self, function: Function, start: Point) -> Point | None:
        """A point of lower cost, or None if there is none to be found."""
        found = self._line_search(function, start)
        if found is None and self.memory:
            self.memory.clear()
            found = self._line_search(function, start)
        if found is not None:
            move, change = found.position - start.position, found.gradient - start.gradient
            if (curvature := _dot(move, change)) > 0:
                self.memory.append((move, change, curvature))
        return found

    def _direction(self, at: Point) -> np.ndarray:
        direction = -at.gradient
        if not self.memory:
            length = _dot(direction, direction) ** 0.5
            return direction * (FIRST_STEP * _dot(at.position, at.position) ** 0.5 / (length or 1))
        shares = []
        for move, change, curvature in reversed(self.memory):
            shares.append(_dot(move, direction) / curvature)
            direction -= shares[-1] * change
        _, change, curvature = self.memory[-1]
        direction *= curvature / _dot(change, change)
        for move, change, curvature in self.memory:
            direction += (shares.pop() - _dot(change, direction) / curvature) * move
        return direction

    def _line_search(self, function: Function, start: Point) -> Point | None:
        """Bracket a step that meets the weak Wolfe conditions, which suit a cost with kinks."""
        direction = self._direction(start)
        slope = _dot(start.gradient, direction)
        if not slope < 0:
            return None
        low, high, length, best = 0.0, np.inf, 1.0, None
        for _ in range(TRIALS):
            position = start.position + length * direction
            cost, gradient = function(position)
            if cost < start.cost + SUFFICIENT_DECREASE * length * slope:
                low, best = length, Point(position, cost, gradient())
                if _dot(best.gradient, direction) >= CURVATURE * slope:
                    break
            else:
                high = length
            length = 2 * length if high == np.inf else (low + high) / 2
        return best


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.vdot(left, right))
