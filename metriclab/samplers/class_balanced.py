"""Class-balanced batches as a pure function of (seed, step).

Picture an endless stream of rows. It is made of passes; a pass visits every class once, in a shuffled order;
and a visit takes the class's next few images. Batch t is the t-th slice of that stream. All passes are
equally long, so any slice is found by arithmetic, with no state to save or replay.
"""

import math

import numpy as np

from metriclab.errors import InputError

_AT_ONCE = 8  # batches, since small arrays cost as much as large ones
_SHUFFLE_ROUNDS = np.arange(12, dtype=np.uint64)[:, None]


class ClassBalancedSampler:
    """`batches(step)` gives `batch_size` rows, `per_class` from each class in the batch.

    No row comes twice in a batch unless there are fewer rows than `batch_size`. A smaller class gives what it
    has, so a lone image is only ever a negative, and other classes fill the gap. Where the classes are too
    few to fill a batch, each gives more.
    """

    def __init__(self, labels: np.ndarray, batch_size: int, per_class: int, seed: int) -> None:
        if not 1 <= per_class <= batch_size:
            raise InputError(f"per_class must be from 1 to the batch size ({batch_size}), not {per_class}.")
        if seed < 0:
            raise InputError(f"seed must be 0 or more, not {seed}.")
        if not len(labels):
            raise InputError("There are no samples to make batches from.")
        self.batch_size, self.seed = batch_size, seed
        self._rows = np.argsort(labels, kind="stable")
        self._sizes = np.unique(labels, return_counts=True)[1]
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._keys = np.random.default_rng(seed).integers(2**63, size=len(self._sizes), dtype=np.uint64)
        while np.minimum(self._sizes, per_class).sum() < min(batch_size, len(labels)):
            per_class += 1
        self._visit = np.minimum(self._sizes, per_class)
        self._pass_length = int(self._visit.sum())

        # A batch that lies across a reshuffle could meet a class twice. Long passes have room to keep the
        # classes that end one pass from starting the next. Short ones keep their order until a pass and a
        # batch end together. A class's images do likewise, until they and a visit end together.
        self._roomy = self._pass_length >= 3 * (batch_size + per_class)
        self._passes_per_order = 1 if self._roomy else batch_size // math.gcd(batch_size, self._pass_length)
        two_visits_in_a_batch = self._pass_length < batch_size + per_class
        visits = self._passes_per_order if two_visits_in_a_batch else 1
        self._period = np.lcm(self._sizes, self._visit * visits)
        self._batches: tuple[int, np.ndarray] | None = None
        self._latest: tuple[int, np.ndarray, np.ndarray] | None = None

    def __call__(self, step: int) -> np.ndarray:
        if len(self._rows) < self.batch_size:
            return filled(self._rows, np.repeat(self._sizes, self._sizes), self.batch_size, step)
        first = step - step % _AT_ONCE
        if self._batches is None or self._batches[0] != first:
            self._batches = first, self._stream(first * self.batch_size, _AT_ONCE * self.batch_size)
        return self._batches[1].reshape(_AT_ONCE, -1)[step - first].copy()

    def _stream(self, start: int, length: int) -> np.ndarray:
        passes, offsets = np.divmod(start + np.arange(length), self._pass_length)
        classes, taken = np.empty_like(passes), np.empty_like(passes)
        for number in range(passes[0], passes[-1] + 1):
            here = passes == number
            order, ends = self._class_order(number // self._passes_per_order)
            slots = np.searchsorted(ends, offsets[here], side="right")
            classes[here] = order[slots]
            taken[here] = (number + 1) * self._visit[order[slots]] - (ends[slots] - offsets[here])
        sizes = self._sizes[classes]
        keys = self._keys[classes] + (taken // self._period[classes]).astype(np.uint64)
        return self._rows[self._starts[classes] + _shuffled(taken % sizes, sizes, keys)].astype(np.int64)

    def _class_order(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The `number`-th order of classes, and where in the pass each one's visit ends."""
        latest = self._latest
        if latest is None or latest[0] != number:
            order = self._permutation(number)
            if self._roomy and number:
                recent = self._batchful(self._permutation(number - 1)[::-1])
                first = self._batchful(order[~np.isin(order, recent)])
                order = np.concatenate([first, order[~np.isin(order, first)]])
            latest = self._latest = (number, order, np.cumsum(self._visit[order]))
        return latest[1:]

    def _permutation(self, number: int) -> np.ndarray:
        return np.random.default_rng([self.seed, 1, number]).permutation(len(self._sizes))

    def _batchful(self, order: np.ndarray) -> np.ndarray:
        """The fewest leading classes that fill a batch."""
        return order[: np.searchsorted(np.cumsum(self._visit[order]), self.batch_size) + 1]


def filled(rows: np.ndarray, class_sizes: np.ndarray, length: int, step: int) -> np.ndarray:
    """`rows`, and then repeats of them, in turn, up to `length`. `class_sizes` has an entry for each row.

    A lone image is not repeated, unless all are alone: it would pass for its own positive.
    """
    spare, missing = rows[class_sizes >= min(2, class_sizes.max())], length - len(rows)
    return np.concatenate([rows, spare[(step * missing + np.arange(missing)) % len(spare)]])


def _shuffled(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Entry `position` of a permutation of `size` things chosen by `key`, without making the permutation.

    This is the swap-or-not shuffle: each round pairs the positions up, and a coin for each pair swaps it.
    """
    round_keys = _hash(_hash(keys) + _SHUFFLE_ROUNDS)
    pivots = (round_keys % sizes.astype(np.uint64)).astype(np.int64)
    for round_key, pivot in zip(round_keys, pivots, strict=True):
        partners = (pivot - positions) % sizes
        coins = _hash(round_key + np.maximum(positions, partners).astype(np.uint64)) >> 63
        positions = np.where(coins, partners, positions)
    return positions


def _hash(values: np.ndarray) -> np.ndarray:
    """Scramble uint64 values, with SplitMix64's multipliers."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    return (values ^ (values >> 27)) * 0x94D049BB133111EB
