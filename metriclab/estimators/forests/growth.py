"""Growing all trees together, one depth at a time."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from metriclab.estimators.forests.criteria import Criterion
from metriclab.estimators.forests.splitting import Scratch, Splits, SplitSettings, split_nodes
from metriclab.estimators.forests.trees import TEST, Level, Trees
from metriclab.estimators.workers import Workers


class Objective(Protocol):
    """The part of training that knows the targets: it sets the split criterion before each depth."""

    def criteria(self, level: Level) -> list[Criterion]:
        """For each worker, the criterion by which to split `level`."""

    def advance(self, children: Level) -> None:
        """Take note of a new level."""


@dataclass(frozen=True)
class GrownForest:
    """The finished trees, with the training rows in each node and the gain of each feature."""

    trees: Trees
    levels: list[Level]
    gains: np.ndarray  # summed for each feature


def grow(
    codes: np.ndarray,
    objective: Objective,
    n_trees: int,
    max_depth: int,
    settings: SplitSettings,
    seed: int,
    workers: Workers,
) -> GrownForest:
    n_rows, n_columns = codes.shape
    start = np.arange(n_trees, dtype=np.int32) * n_rows
    order = np.tile(np.arange(n_rows, dtype=np.uint32), n_trees)
    levels = [Level(order, start, start + n_rows, np.empty(0, np.int64))]
    scratch = [Scratch.allocate(n_rows, n_columns) for _ in range(workers.count)]
    seeds = np.random.default_rng(seed)
    tests: list[np.ndarray] = []
    gains = np.zeros(n_columns)

    def split(level: Level, splits: Splits) -> None:
        criteria, level_seed = objective.criteria(level), int(seeds.integers(2**62))

        def task(worker: int, first: int, stop: int) -> None:
            split_nodes(
                codes, level, first, stop, level_seed, settings, criteria[worker], scratch[worker], splits
            )

        workers.over_nodes(task, level.sizes)

    while True:
        level = levels[-1]
        splits = Splits(*(np.zeros(len(level.start), kind) for kind in (TEST, np.int32, np.float32)))
        splits.tests["threshold"] = np.inf
        tests.append(splits.tests)
        if len(levels) <= max_depth:
            split(level, splits)
        parents = np.flatnonzero(splits.middle)
        if not len(parents):
            return GrownForest(_link(levels, tests), levels, gains)
        for role in "feature", "partner":
            gains += np.bincount(splits.tests[role], np.maximum(splits.gain, 0), n_columns)
        start, end = np.empty((2, 2 * len(parents)), np.int32)
        start[::2], end[1::2] = level.start[parents], level.end[parents]
        start[1::2] = end[::2] = splits.middle[parents]
        levels.append(Level(order, start, end, parents))
        objective.advance(levels[-1])


def _link(levels: list[Level], tests: list[np.ndarray]) -> Trees:
    ends = np.cumsum([len(level.start) for level in levels]).tolist()
    child = np.arange(ends[-1], dtype=np.uint32)
    for above, first, stop, level in zip([0, *ends], ends, ends[1:], levels[1:], strict=False):
        child[above + level.parents] = np.arange(first, stop, 2)
    return Trees(np.concatenate(tests), child, tuple(ends))
