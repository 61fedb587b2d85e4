"""Growing all trees together, one depth at a time."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from metriclab.estimators.forests.coding import TOP_CODE
from metriclab.estimators.forests.criteria import Criterion
from metriclab.estimators.forests.splitting import Rules, Scratch, Splits, split_nodes
from metriclab.estimators.forests.trees import Trees
from metriclab.estimators.forests.workers import Workers


@dataclass(frozen=True)
class Level:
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


class Objective(Protocol):
    """The side of growth that knows the targets."""

    def criteria(self, level: Level) -> list[Criterion]:
        """For each worker, the criterion by which to split `level`."""

    def advance(self, children: Level) -> None:
        """Take note of a new level."""


@dataclass(frozen=True)
class Grown:
    trees: Trees
    levels: list[Level]
    gains: np.ndarray  # summed for each feature


def grow(
    codes: np.ndarray,
    objective: Objective,
    n_trees: int,
    max_depth: int,
    rules: Rules,
    seed: int,
    workers: Workers,
) -> Grown:
    n_rows, n_columns = codes.shape
    start = np.arange(n_trees, dtype=np.int32) * n_rows
    order = np.tile(np.arange(n_rows, dtype=np.uint32), n_trees)
    levels = [Level(order, start, start + n_rows, np.empty(0, np.int64))]
    scratch = [Scratch.allocate(n_rows, n_columns) for _ in range(workers.count)]
    seeds = np.random.default_rng(seed)
    tests: list[Splits] = []
    gains = np.zeros(n_columns)

    def split(level: Level, splits: Splits) -> None:
        criteria, level_seed = objective.criteria(level), int(seeds.integers(2**62))

        def task(worker: int, first: int, stop: int) -> None:
            nodes = (order, level.start, level.end, first, stop)
            split_nodes(codes, *nodes, level_seed, rules, criteria[worker], scratch[worker], splits)

        workers.over_nodes(task, level.sizes)

    while True:
        level = levels[-1]
        tests.append(splits := _all_leaves(len(level.start)))
        if len(levels) <= max_depth:
            split(level, splits)
        parents = np.flatnonzero(splits.middle)
        if not len(parents):
            return Grown(_link(levels, tests), levels, gains)
        gains += np.bincount(splits.feature, np.maximum(splits.gain, 0), n_columns)
        start, end = np.empty((2, 2 * len(parents)), np.int32)
        start[::2], end[1::2] = level.start[parents], level.end[parents]
        start[1::2] = end[::2] = splits.middle[parents]
        levels.append(Level(order, start, end, parents))
        objective.advance(levels[-1])


def _all_leaves(count: int) -> Splits:
    return Splits(
        np.zeros(count, np.uint32),
        np.full(count, TOP_CODE, np.uint16),
        np.zeros(count, np.int32),
        np.zeros(count, np.float32),
    )


def _link(levels: list[Level], tests: list[Splits]) -> Trees:
    ends = np.cumsum([len(level.start) for level in levels]).tolist()
    child = np.arange(ends[-1], dtype=np.uint32)
    for above, first, stop, level in zip([0, *ends], ends, ends[1:], levels[1:], strict=False):
        child[above + level.parents] = np.arange(first, stop, 2)
    feature = np.concatenate([splits.feature for splits in tests])
    return Trees(feature, np.concatenate([splits.threshold for splits in tests]), child, tuple(ends))
