import numpy as np

from metriclab.data.samples import balanced_subset


def test_a_sample_takes_images_in_fours_from_as_many_classes_as_it_can():
    many = np.random.default_rng(0).permutation(np.repeat(np.arange(500), 5))
    assert sorted(set(np.bincount(many[balanced_subset(many, 400)]))) == [0, 4]
    uneven = np.repeat([0, 1, 2], [1, 100, 900])
    assert np.bincount(uneven[balanced_subset(uneven, 41)]).tolist() == [1, 20, 20]
    assert (
        balanced_subset(uneven, None).tolist() == balanced_subset(uneven, 5000).tolist() == list(range(1001))
    )
