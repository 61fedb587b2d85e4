"""The trees' storage, during growth and after it, and their traversal."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from metriclab.estimators.forests.compiling import jitable, kernel

TEST = np.dtype(
    [("feature", np.uint32), ("partner", np.uint32), ("slope", np.float32), ("threshold", np.float32)],
    align=True,
)
_INTERLEAVED_ROWS = 16


@jitable
def goes_right(test: Any, codes: np.ndarray, row: int) -> bool:
    """In float32, to the last bit as in the search for the test. A test of one feature has slope 0."""
    value = np.float32(codes[row, test.feature]) + test.slope * np.float32(codes[row, test.partner])
    return value > test.threshold


class Level(NamedTuple):
    """The nodes at one depth. Node i holds the rows `order[start[i]:end[i]]`.

    `order` lists all rows once for each tree. Below the roots, nodes 2j and 2j + 1 are the children of
    node `parents[j]` of the level above.
    """

    order: np.ndarray
    start: np.ndarray
    end: np.ndarray
    parents: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return self.end - self.start


@dataclass(frozen=True)
class Trees:
    """All nodes of all trees, depth by depth: node t is the root of tree t.

    A row goes on to node `child` or `child + 1`. A leaf is its own child, with an infinite threshold.
    """

    tests: np.ndarray
    child: np.ndarray
    level_ends: tuple[int, ...]

    @property
    def depth(self) -> int:
        return len(self.level_ends) - 1

    def descend(self, codes: np.ndarray, depth: int) -> np.ndarray:
        """Trees × rows: the node that each row reaches within `depth` tests."""
        roots = np.arange(self.level_ends[0], dtype=np.uint32)
        nodes = np.repeat(roots[:, None], len(codes), axis=1)
        _descend(codes, self.tests, self.child, depth, nodes)
        return nodes

    def ancestors(self, depth: int) -> np.ndarray:
        """For each node, the one that replaces it when the trees are cut at `depth`."""
        ancestor = np.arange(len(self.child))
        for level in range(depth, self.depth):
            nodes = np.arange(self.level_ends[level - 1] if level else 0, self.level_ends[level])
            parents = nodes[self.child[nodes] != nodes]
            ancestor[self.level_ends[level] : self.level_ends[level + 1]] = np.repeat(ancestor[parents], 2)
        return ancestor


@kernel
def _descend(
    codes: np.ndarray,
    tests: np.ndarray,
    child: np.ndarray,
    depth: int,
    nodes: np.ndarray,
) -> None:
    for tree in range(len(nodes)):
        # Several rows take each step together, so that their waits for memory overlap.
        for first in range(0, len(codes), _INTERLEAVED_ROWS):
            stop = first + _INTERLEAVED_ROWS if first + _INTERLEAVED_ROWS < len(codes) else len(codes)
            for _ in range(depth):
                moved = False
                for row in range(np.uint64(first), np.uint64(stop)):
                    node = nodes[tree, row]
                    nodes[tree, row] = child[node] + goes_right(tests[node], codes, row)
                    moved |= child[node] != node
                if not moved:
                    break
