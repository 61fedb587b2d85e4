import pickle

import numpy as np
import pytest

from metriclab.errors import InputError
from metriclab.samplers.class_balanced import ClassBalancedSampler


def labels_of(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


@pytest.mark.parametrize("classes", [8, 9, 13, 26, 27, 100])
def test_each_class_in_a_batch_has_per_class_rows(classes):
    labels = labels_of(np.arange(classes) + 4)
    batches = ClassBalancedSampler(labels, 32, 4, seed=1)
    for step in range(40):
        assert np.unique(labels[batches(step)], return_counts=True)[1].tolist() == [4] * 8


def test_a_batch_depends_only_on_seed_and_step():
    labels = labels_of([7] * 50)
    batches = ClassBalancedSampler(labels, 16, 4, seed=1)
    steps = [0, 1, 12, 13, 500, 10**12]
    forwards = [batches(step).tolist() for step in steps]
    for other in (ClassBalancedSampler(labels, 16, 4, seed=1), pickle.loads(pickle.dumps(batches))):
        assert [other(step).tolist() for step in reversed(steps)] == forwards[::-1]
    assert ClassBalancedSampler(labels, 16, 4, seed=2)(0).tolist() != forwards[0]


def test_class_sizes_1_3_and_50():
    labels = labels_of([1, 3, 50])
    batches = ClassBalancedSampler(labels, 12, 4, seed=0)
    rows = np.stack([batches(step) for step in range(6)])
    assert all(np.bincount(labels[batch]).tolist() == [1, 3, 8] and len(set(batch)) == 12 for batch in rows)
    assert len(set(rows[labels[rows] == 2])) == 48


def test_a_singleton_class_is_not_repeated_to_fill_a_batch():
    labels = labels_of([1, 3, 50])
    for step in range(20):
        rows = ClassBalancedSampler(labels, 64, 4, seed=0)(step)
        assert (len(rows), len(set(rows)), np.bincount(labels[rows])[0]) == (64, 54, 1)


def test_few_classes_give_more_of_each():
    labels = labels_of([100, 40, 70])
    assert sorted(np.bincount(labels[ClassBalancedSampler(labels, 60, 4, seed=0)(3)])) == [20, 20, 20]


@pytest.mark.parametrize("seed", range(60))
def test_any_data_is_visited_evenly_and_without_repeats(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, rng.choice([3, 8, 30]), rng.choice([2, 5, 12, 30, 80]))
    batch_size, per_class = int(rng.integers(6, 40)), int(rng.integers(1, 7))
    labels = labels_of(sizes)
    batches = ClassBalancedSampler(labels, batch_size, per_class, seed)
    uses = np.zeros(len(labels), int)
    for step in range(50):
        rows = batches(step)
        assert (rows.shape, rows.dtype) == ((batch_size,), np.int64)
        assert len(set(rows)) == min(batch_size, len(labels))
        np.add.at(uses, rows, 1)
        assert all(np.ptp(uses[labels == label]) <= 1 for label in set(labels[rows]))
    if (full := sizes >= per_class).any() and np.minimum(sizes, per_class).sum() >= batch_size:
        assert np.ptp(np.bincount(labels, uses)[full]) <= per_class


def test_classes_and_images_meet_new_company():
    labels = labels_of([12] * 40)
    batches = ClassBalancedSampler(labels, 16, 2, seed=0)
    together = np.zeros((len(labels), len(labels)), int)
    for step in range(3000):
        rows = batches(step)
        together[np.ix_(rows, rows)] += 1
    positives = together[(labels[:, None] == labels) & ~np.eye(len(labels), dtype=bool)]
    assert positives.mean() == pytest.approx(100 / 11)
    assert positives.std() < 1.15 * np.sqrt(100 / 11 * 10 / 11)  # as for truly random pairings
    assert all(len(set(labels[row > 0])) == 40 for row in together)


@pytest.mark.parametrize(("batch_size", "per_class", "seed"), [(8, 0, 0), (2, 4, 0), (8, 4, -1)])
def test_wrong_settings_are_refused(batch_size, per_class, seed):
    with pytest.raises(InputError):
        ClassBalancedSampler(labels_of([4, 4]), batch_size, per_class, seed)
