"""The search for each node's best random test."""

from typing import Any, NamedTuple

import numpy as np

from metriclab.estimators.forests.compiling import jitable, kernel, method
from metriclab.estimators.forests.criteria import Criterion
from metriclab.estimators.forests.simd import (
    WIDTH,
    Float32x8,
    aligned_zeros,
    extract_lane,
    gather,
    load,
    rotate,
    splat,
    store,
    where_le,
)
from metriclab.estimators.forests.trees import Level, goes_right

_prepare, _score = method("prepare"), method("score")


class SplitSettings(NamedTuple):
    """The estimator's settings for the search at a node, checked and in a form that numba takes."""

    n_features: int
    n_thresholds: int
    pair_share: float
    min_split: int
    min_leaf: int


class Splits(NamedTuple):
    """The chosen split of each node of a level. Its rows up to `middle` went left; a leaf's `middle` is 0."""

    tests: np.ndarray
    middle: np.ndarray
    gain: np.ndarray


class Scratch(NamedTuple):
    """One worker's arrays."""

    values: np.ndarray  # eight feature values for each of the node's rows
    row_buffer: np.ndarray
    permutation: np.ndarray  # all features; the first ones are those drawn
    swaps: np.ndarray
    columns: np.ndarray  # each lane's feature
    numbers: np.ndarray  # scalars to be loaded as one vector

    @classmethod
    def allocate(cls, n_rows: int, n_features: int) -> "Scratch":
        return cls(
            aligned_zeros(n_rows * WIDTH),
            np.empty(n_rows, np.uint32),
            np.arange(n_features),
            np.empty(n_features, np.int64),
            np.zeros(WIDTH, np.int64),
            aligned_zeros(WIDTH),
        )


@kernel
def split_nodes(
    codes: np.ndarray,
    level: Level,
    first: int,
    stop: int,
    seed: int,
    settings: SplitSettings,
    criterion: Criterion,
    scratch: Scratch,
    splits: Splits,
) -> None:
    """Split the nodes from `first` to `stop`, and move each one's left rows ahead of its right rows."""
    for node in range(first, stop):
        rows = level.order[level.start[node] : level.end[node]]
        if len(rows) < settings.min_split:
            continue
        can_gain, summary = _prepare(criterion, rows, node)
        if not can_gain:
            continue
        # Each node has its own random stream, so it does not matter which thread takes it.
        state, test = seed + (np.int64(level.start[node]) << 32), splits.tests[node]
        gain = _choose_test(codes, rows, state, settings, criterion, summary, scratch, test)
        if gain > -np.inf:
            splits.gain[node] = gain
            splits.middle[node] = level.start[node] + _partition(codes, rows, test, scratch.row_buffer)


@jitable
def _choose_test(
    codes: np.ndarray,
    rows: np.ndarray,
    state: int,
    settings: SplitSettings,
    criterion: Criterion,
    summary: Any,
    scratch: Scratch,
    test: Any,
) -> float:
    """Write the best test to `test` and return its gain. Draws further features while none can split."""
    permutation, columns, n_columns = scratch.permutation, scratch.columns, len(scratch.permutation)
    best, drawn = -np.inf, 0
    while drawn < n_columns and (drawn < settings.n_features or best == -np.inf):
        wanted = (settings.n_features if drawn < settings.n_features else n_columns) - drawn
        block = wanted if wanted < WIDTH else WIDTH
        for i in range(drawn, drawn + block):
            state += 1
            other = scratch.swaps[i] = i + int(_uniform(state) * (n_columns - i))
            permutation[i], permutation[other] = permutation[other], permutation[i]
        # A block of under eight features repeats across the lanes, with other thresholds.
        for i in range(WIDTH):
            columns[i] = permutation[drawn + i] if i < block else columns[i - block]
        drawn += block
        low, high = _read_columns(codes, rows, columns, scratch.values)
        slopes = splat(0.0)
        if settings.pair_share and block > 1:
            state, uniform = _uniform_vector(state, scratch.numbers)
            slopes = _slopes(uniform, settings.pair_share, high - low, scratch)
            low, high = _add_partners(scratch.values, len(rows), slopes)
        untried, at_once = block * settings.n_thresholds, block * (WIDTH // block)
        while untried > 0:
            state, uniform = _uniform_vector(state, scratch.numbers)
            thresholds = low + uniform * (high - low)
            thresholds = where_le(high, thresholds, low, thresholds)  # rounding can reach the top
            gains, left = _score(criterion, summary, scratch.values, thresholds)
            smaller = where_le(left + left, len(rows), left, len(rows) - left)
            gains = where_le(settings.min_leaf, smaller, gains, -np.inf)
            for i in range(untried if untried < at_once else at_once):
                if extract_lane(gains, i) > best:
                    best, test.slope, test.threshold = (
                        extract_lane(gains, i),
                        extract_lane(slopes, i),
                        extract_lane(thresholds, i),
                    )
                    test.feature, test.partner = columns[i], columns[(i + (test.slope != 0)) % WIDTH]
            untried -= at_once
    while drawn:  # the next node must find the features in order
        drawn -= 1
        other = scratch.swaps[drawn]
        permutation[drawn], permutation[other] = permutation[other], permutation[drawn]
    return best


@jitable
def _uniform(counter: int) -> float:
    """A number in (0, 1) for each counter: SplitMix64."""
    bits = np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (np.int64(bits >> np.uint64(32)) + 0.5) / 4294967296.0


@jitable
def _uniform_vector(state: int, buffer: np.ndarray) -> tuple[int, Float32x8]:
    for i in range(WIDTH):
        buffer[i] = _uniform(state + 1 + i)
    return state + WIDTH, load(buffer, 0)


@jitable
def _read_columns(
    codes: np.ndarray, rows: np.ndarray, c: np.ndarray, values: np.ndarray
) -> tuple[Float32x8, Float32x8]:
    """Copy the rows' codes in the eight columns `c` to `values`, and return their lowest and highest."""
    columns = (c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7])
    low, high = splat(np.inf), splat(-np.inf)
    for i in range(len(rows)):
        row = gather(codes, rows[i] * codes.shape[1], columns)
        store(values, i * WIDTH, row)
        low, high = where_le(low, row, low, row), where_le(row, high, high, row)
    return low, high


@jitable
def _slopes(uniform: Float32x8, pair_share: float, spans: Float32x8, scratch: Scratch) -> Float32x8:
    """±1 in the lanes that pair with the next one, which takes two features that both vary in the node."""
    for i in range(WIDTH):
        scratch.numbers[i] = scratch.columns[i] != scratch.columns[(i + 1) % WIDTH]
    slopes = where_le(uniform, pair_share / 2, -1.0, where_le(uniform, pair_share, 1.0, 0.0))
    return where_le(load(scratch.numbers, 0) * spans * rotate(spans), 0.0, 0.0, slopes)


@jitable
def _add_partners(values: np.ndarray, size: int, slopes: Float32x8) -> tuple[Float32x8, Float32x8]:
    """Add `slopes` × the next lane to each lane, and return the new lowest and highest."""
    low, high = splat(np.inf), splat(-np.inf)
    for i in range(size):
        row = load(values, i * WIDTH)
        row += slopes * rotate(row)
        store(values, i * WIDTH, row)
        low, high = where_le(low, row, low, row), where_le(row, high, high, row)
    return low, high


@jitable
def _partition(codes: np.ndarray, rows: np.ndarray, test: Any, buffer: np.ndarray) -> int:
    """Stable, which keeps classes in runs, and free of branches, which a random test would defeat."""
    right = 0
    for i in range(len(rows)):
        row = rows[i]
        rows[np.uint64(i - right)] = buffer[np.uint64(right)] = row
        right += goes_right(test, codes, row)
    left = len(rows) - right
    for i in range(right):
        rows[np.uint64(left + i)] = buffer[i]
    return left
