"""The search for each node's best random test."""

from typing import Any, NamedTuple

import numpy as np

from metriclab.estimators.forests.compiling import inner, kernel, method
from metriclab.estimators.forests.criteria import Criterion
from metriclab.estimators.forests.lanes import WIDTH, Lanes, gather, if_at_most, lane, load, splat, store

_prepare, _score = method("prepare"), method("score")


class Rules(NamedTuple):
    n_features: int
    n_thresholds: int
    min_split: int
    min_leaf: int


class Splits(NamedTuple):
    """For each node of a level. Its rows up to `middle` went left; `middle` stays 0 in a leaf."""

    feature: np.ndarray
    threshold: np.ndarray
    middle: np.ndarray
    gain: np.ndarray


class Scratch(NamedTuple):
    """One worker's arrays."""

    values: np.ndarray  # the node's codes in eight columns
    spare_rows: np.ndarray
    deck: np.ndarray  # all features; the first ones are those drawn
    swaps: np.ndarray
    columns: np.ndarray  # each lane's feature
    uniform: np.ndarray

    @classmethod
    def allocate(cls, n_rows: int, n_features: int) -> "Scratch":
        return cls(
            np.empty(n_rows * WIDTH, np.float32),
            np.empty(n_rows, np.uint32),
            np.arange(n_features),
            np.empty(n_features, np.int64),
            np.zeros(WIDTH, np.int64),
            np.empty(WIDTH, np.float32),
        )


@kernel
def split_nodes(
    codes: np.ndarray,
    order: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    first: int,
    stop: int,
    seed: int,
    rules: Rules,
    criterion: Criterion,
    scratch: Scratch,
    splits: Splits,
) -> None:
    """Split the nodes from `first` to `stop`, and move each one's left rows ahead of its right rows."""
    for node in range(first, stop):
        rows = order[start[node] : end[node]]
        if len(rows) < rules.min_split:
            continue
        can_gain, summary = _prepare(criterion, rows, node)
        if not can_gain:
            continue
        # Each node has its own random stream, so it does not matter which thread takes it.
        state = seed + (np.int64(start[node]) << 32)
        gain, feature, threshold = _best_test(codes, rows, state, rules, criterion, summary, scratch)
        if feature >= 0:
            splits.feature[node], splits.threshold[node], splits.gain[node] = feature, threshold, gain
            splits.middle[node] = start[node] + _partition(
                codes, rows, feature, threshold, scratch.spare_rows
            )


@inner
def _best_test(
    codes: np.ndarray,
    rows: np.ndarray,
    state: int,
    rules: Rules,
    criterion: Criterion,
    summary: Any,
    scratch: Scratch,
) -> tuple[float, int, int]:
    """(gain, feature, threshold). Draws further features while none can split; feature −1 if none does."""
    deck, n_columns = scratch.deck, len(scratch.deck)
    best_gain, best_feature, best_threshold = -np.inf, -1, 0
    drawn = 0
    while drawn < n_columns and (drawn < rules.n_features or best_feature < 0):
        wanted = (rules.n_features if drawn < rules.n_features else n_columns) - drawn
        block = wanted if wanted < WIDTH else WIDTH
        for i in range(drawn, drawn + block):
            state += 1
            other = scratch.swaps[i] = i + int(_uniform(state) * (n_columns - i))
            deck[i], deck[other] = deck[other], deck[i]
        # A block of under eight features repeats across the lanes, with other thresholds.
        for i in range(WIDTH):
            scratch.columns[i] = deck[drawn + i] if i < block else scratch.columns[i - block]
        drawn += block
        low, high = _read_columns(codes, rows, scratch.columns, scratch.values)
        untried, at_once = block * rules.n_thresholds, block * (WIDTH // block)
        while untried > 0:
            for i in range(WIDTH):
                state += 1
                scratch.uniform[i] = _uniform(state)
            thresholds = low + load(scratch.uniform, 0) * (high - low)
            thresholds = if_at_most(high, thresholds, low, thresholds)  # rounding can reach the top
            gains, left = _score(criterion, summary, scratch.values, thresholds)
            smaller = if_at_most(left + left, len(rows), left, len(rows) - left)
            gains = if_at_most(rules.min_leaf, smaller, gains, -np.inf)
            for i in range(untried if untried < at_once else at_once):
                if lane(gains, i) > best_gain:
                    best_gain, best_feature = lane(gains, i), scratch.columns[i]
                    best_threshold = int(lane(thresholds, i))
            untried -= at_once
    while drawn:  # the next node must find the deck in order
        drawn -= 1
        other = scratch.swaps[drawn]
        deck[drawn], deck[other] = deck[other], deck[drawn]
    return best_gain, best_feature, best_threshold


@inner
def _uniform(counter: int) -> float:
    """A number in [0, 1) for each counter: SplitMix64."""
    bits = np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits >> np.uint64(32)) / 4294967296.0


@inner
def _read_columns(
    codes: np.ndarray, rows: np.ndarray, c: np.ndarray, values: np.ndarray
) -> tuple[Lanes, Lanes]:
    """Copy the rows' codes in the eight columns `c` to `values`, and return their lowest and highest."""
    columns = (c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7])
    low, high = splat(np.inf), splat(0.0)
    for i in range(len(rows)):
        row = gather(codes, rows[i] * codes.shape[1], columns)
        store(values, i * WIDTH, row)
        low, high = if_at_most(low, row, low, row), if_at_most(row, high, high, row)
    return low, high


@inner
def _partition(codes: np.ndarray, rows: np.ndarray, feature: int, threshold: int, spare: np.ndarray) -> int:
    """Stable, which keeps classes in runs, and free of branches, which a random test would defeat."""
    left = 0
    for i in range(len(rows)):
        row = rows[i]
        rows[np.uint64(left)] = spare[np.uint64(i - left)] = row
        left += codes[row, np.uint64(feature)] <= threshold
    for i in range(len(rows) - left):
        rows[np.uint64(left + i)] = spare[i]
    return left
