import numpy as np

from metriclab.samplers import ShuffledSampler

LABELS = np.arange(50) // 5


def test_an_epoch_repeats_no_row_and_the_next_has_another_order():
    sampler = ShuffledSampler(LABELS, 8)
    first, second = (np.concatenate([sampler(6 * epoch + step) for step in range(6)]) for epoch in (0, 1))
    assert len(first) == len(set(first)) == len(set(second)) == 48
    assert set(first) != set(second)  # other rows are dropped


def test_a_batch_depends_only_on_the_seed_and_the_step():
    sampler = ShuffledSampler(LABELS, 8, seed=3)
    last = [sampler(step).tolist() for step in range(20)][-1]
    assert ShuffledSampler(LABELS, 8, 2, seed=3)(19).tolist() == last
    assert ShuffledSampler(LABELS, 8, seed=4)(19).tolist() != last


def test_too_few_rows_are_repeated_except_a_lone_one():
    assert np.bincount(ShuffledSampler(np.array([0, 0, 1]), 7)(5)).tolist() == [3, 3, 1]
