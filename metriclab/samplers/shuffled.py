"""Batches drawn without regard to class, as a pure function of (seed, step)."""

import numpy as np

from metriclab.samplers.class_balanced import pad_with_repeats


class ShuffledSampler:
    """Each epoch shuffles the training set, cuts it into batches, and drops the incomplete last one.

    It suits losses that score classes. With many classes, few images have a positive in their batch.

    Args:
        labels: The training set's class numbers.
        batch_size: Over all devices.
        per_class: Has no effect. `MetricDataModule` gives it to every sampler.
        seed: For the order.
    """

    def __init__(self, labels: np.ndarray, batch_size: int, per_class: int = 1, seed: int = 0) -> None:
        self.class_sizes, self.batch_size, self.seed = np.bincount(labels)[labels], batch_size, seed

    def __call__(self, step: int) -> np.ndarray:
        count, size = len(self.class_sizes), self.batch_size
        epoch, number = divmod(step, max(1, count // size))
        order = np.random.default_rng([self.seed, epoch]).permutation(count)
        rows = order[number * size : (number + 1) * size]
        return pad_with_repeats(rows, self.class_sizes[rows], size, step)
