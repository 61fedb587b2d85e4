"""Class-balanced (P × K, or m-per-class) batches as a pure function of (seed, step).

Picture an endless stream of rows. It is made of cycles. A cycle visits every class once, in shuffled order,
and a visit takes the class's next few images. Batch t is the t-th slice of that stream. All cycles are
equally long, so any slice is found by arithmetic, with no state to save or replay.
"""

import math

import numpy as np

from metriclab.errors import InputError

_BATCHES_AT_ONCE = 8  # NumPy takes about as long for a small array as for a large one
_SHUFFLE_ROUNDS = np.arange(12, dtype=np.uint64)[:, None]


class ClassBalancedSampler:
    """Batches with `per_class` samples from each of their classes (P × K, or m-per-class, sampling).

    This is the default, since a loss on pairs or triplets needs positives in the batch. Classes take turns in
    shuffled order. A class with fewer than `per_class` samples gives what it has, and other classes fill the
    gap. Where the classes are too few to fill a batch, each gives more. No row comes twice in a batch unless
    there are fewer rows than `batch_size`.

    Args:
        labels: The training set's N class numbers.
        batch_size: The rows in a batch, over all devices.
        per_class: The rows from each class, from 1 to `batch_size`.
        seed: At least 0. A batch depends only on it and on the batch's number.

    Raises:
        InputError: If `per_class` or `seed` is out of range, or `labels` is empty.

    Examples:
        >>> import numpy as np
        >>> from metriclab.samplers import ClassBalancedSampler
        >>> labels = np.arange(100) // 10
        >>> sampler = ClassBalancedSampler(labels, batch_size=12, per_class=4, seed=0)
        >>> np.unique(labels[sampler(0)], return_counts=True)[1].tolist()
        [4, 4, 4]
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
        self._per_visit = np.minimum(self._sizes, per_class)
        self._cycle_length = int(self._per_visit.sum())

        # A batch that spans a reshuffle could hold a class twice. Long cycles have room to keep the classes
        # that end one cycle from starting the next. Short ones keep their order until a cycle and a batch
        # end together. A class's images likewise keep their order until they and a visit end together.
        self._long_cycles = self._cycle_length >= 3 * (batch_size + per_class)
        self._cycles_per_order = (
            1 if self._long_cycles else batch_size // math.gcd(batch_size, self._cycle_length)
        )
        two_visits_in_a_batch = self._cycle_length < batch_size + per_class
        visits = self._cycles_per_order if two_visits_in_a_batch else 1
        self._period = np.lcm(self._sizes, self._per_visit * visits)
        self._batches: tuple[int, np.ndarray] | None = None
        self._latest: tuple[int, np.ndarray, np.ndarray] | None = None

    def __call__(self, step: int) -> np.ndarray:
        """Choose a batch.

        Args:
            step: The batch's number, from 0. Batches may be asked for in any order.

        Returns:
            `batch_size` row indices.
        """
        if len(self._rows) < self.batch_size:
            return pad_with_repeats(self._rows, np.repeat(self._sizes, self._sizes), self.batch_size, step)
        first = step - step % _BATCHES_AT_ONCE
        if self._batches is None or self._batches[0] != first:
            self._batches = first, self._stream(first * self.batch_size, _BATCHES_AT_ONCE * self.batch_size)
        return self._batches[1].reshape(_BATCHES_AT_ONCE, -1)[step - first].copy()

    def _stream(self, start: int, length: int) -> np.ndarray:
        cycles, offsets = np.divmod(start + np.arange(length), self._cycle_length)
        classes, taken = np.empty_like(cycles), np.empty_like(cycles)
        for number in range(cycles[0], cycles[-1] + 1):
            here = cycles == number
            order, ends = self._class_order(number // self._cycles_per_order)
            slots = np.searchsorted(ends, offsets[here], side="right")
            classes[here] = order[slots]
            taken[here] = (number + 1) * self._per_visit[order[slots]] - (ends[slots] - offsets[here])
        sizes = self._sizes[classes]
        keys = self._keys[classes] + (taken // self._period[classes]).astype(np.uint64)
        return self._rows[self._starts[classes] + _shuffled(taken % sizes, sizes, keys)].astype(np.int64)

    def _class_order(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The `number`-th order of classes, and where in the cycle each one's visit ends."""
        latest = self._latest
        if latest is None or latest[0] != number:
            order = self._permutation(number)
            if self._long_cycles and number:
                recent = self._classes_for_one_batch(self._permutation(number - 1)[::-1])
                first = self._classes_for_one_batch(order[~np.isin(order, recent)])
                order = np.concatenate([first, order[~np.isin(order, first)]])
            latest = self._latest = (number, order, np.cumsum(self._per_visit[order]))
        return latest[1:]

    def _permutation(self, number: int) -> np.ndarray:
        return np.random.default_rng([self.seed, 1, number]).permutation(len(self._sizes))

    def _classes_for_one_batch(self, order: np.ndarray) -> np.ndarray:
        """The fewest leading classes that fill a batch."""
        return order[: np.searchsorted(np.cumsum(self._per_visit[order]), self.batch_size) + 1]


def pad_with_repeats(rows: np.ndarray, class_sizes: np.ndarray, length: int, step: int) -> np.ndarray:
    """`rows`, and then repeats of them, in turn, up to `length`. `class_sizes` has an entry for each row.

    The only image of a class is not repeated, unless all classes have one: it would be its own positive.
    """
    repeatable, missing = rows[class_sizes >= min(2, class_sizes.max())], length - len(rows)
    return np.concatenate([rows, repeatable[(step * missing + np.arange(missing)) % len(repeatable)]])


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
