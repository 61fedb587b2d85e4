"""L-BFGS one step at a time. Unlike SciPy's, it keeps its memory when the caller revises the objective."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MEMORY = 10
MAX_LINE_SEARCH_STEPS = 25
SUFFICIENT_DECREASE, CURVATURE = 1e-4, 0.9
# With no curvature to go by, a step starts by moving this fraction of the position's length.
FIRST_STEP = 0.1


@dataclass(frozen=True)
class Point:
    """A position, with the cost and the gradient there."""

    position: np.ndarray
    cost: float
    gradient: np.ndarray


# From a position to its cost, and a function for its gradient, which a refused step never needs.
Function = Callable[[np.ndarray], tuple[float, Callable[[], np.ndarray]]]


class LBFGS:
    """Remembers recent changes in position (s) and gradient (y), and steps by the two-loop recursion."""

    def __init__(self) -> None:
        self.memory: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=MEMORY)

    def step(self, function: Function, start: Point) -> Point | None:
        """A point of lower cost, or None if there is none to be found."""
        found = self._line_search(function, start)
        if found is None and self.memory:
            self.memory.clear()
            found = self._line_search(function, start)
        if found is not None:
            s, y = found.position - start.position, found.gradient - start.gradient
            if (curvature := _dot(s, y)) > 0:
                self.memory.append((s, y, curvature))
        return found

    def _direction(self, at: Point) -> np.ndarray:
        direction = -at.gradient
        if not self.memory:
            length = _dot(direction, direction) ** 0.5
            return direction * (FIRST_STEP * _dot(at.position, at.position) ** 0.5 / (length or 1))
        alphas = []
        for s, y, curvature in reversed(self.memory):
            alphas.append(_dot(s, direction) / curvature)
            direction -= alphas[-1] * y
        _, y, curvature = self.memory[-1]
        direction *= curvature / _dot(y, y)
        for s, y, curvature in self.memory:
            direction += (alphas.pop() - _dot(y, direction) / curvature) * s
        return direction

    def _line_search(self, function: Function, start: Point) -> Point | None:
        """Bracket a step that meets the weak Wolfe conditions, which suit a cost with kinks."""
        direction = self._direction(start)
        slope = _dot(start.gradient, direction)
        if not slope < 0:
            return None
        low, high, length, best = 0.0, np.inf, 1.0, None
        for _ in range(MAX_LINE_SEARCH_STEPS):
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
