"""Batches drawn without regard to class, as a pure function of (seed, step)."""

import numpy as np

from metriclab.samplers.class_balanced import pad_with_repeats


class ShuffledSampler:
    """Random batches: each epoch shuffles the training set, and drops the incomplete last batch.

    It suits losses that score classes. With many classes, few samples have a positive in their batch.

    Args:
        labels: The training set's N class numbers.
        batch_size: The rows in a batch, over all devices. If N is smaller, rows are repeated.
        per_class: Has no effect. `MetricDataModule` gives it to every sampler. Defaults to 1.
        seed: A batch depends only on it and on the batch's number. Defaults to 0.

    Examples:
        >>> import numpy as np
        >>> from metriclab.samplers import ShuffledSampler
        >>> sampler = ShuffledSampler(np.array([0, 0, 1, 1, 2, 2]), batch_size=3)
        >>> sorted(sampler(0).tolist() + sampler(1).tolist())  # one epoch
        [0, 1, 2, 3, 4, 5]
    """

    def __init__(self, labels: np.ndarray, batch_size: int, per_class: int = 1, seed: int = 0) -> None:
        self.class_sizes, self.batch_size, self.seed = np.bincount(labels)[labels], batch_size, seed

    def __call__(self, step: int) -> np.ndarray:
        """Choose a batch.

        Args:
            step: The batch's number, from 0. Batches may be asked for in any order.

        Returns:
            `batch_size` row indices.
        """
        count, size = len(self.class_sizes), self.batch_size
        epoch, number = divmod(step, max(1, count // size))
        order = np.random.default_rng([self.seed, epoch]).permutation(count)
        rows = order[number * size : (number + 1) * size]
        return pad_with_repeats(rows, self.class_sizes[rows], size, step)
