import numpy as np

from metriclab.data.samples import sample_of


def test_a_sample_takes_images_in_fours_from_as_many_classes_as_it_can():
    many = np.random.default_rng(0).permutation(np.repeat(np.arange(500), 5))
    assert sorted(set(np.bincount(many[sample_of(many, 400)]))) == [0, 4]
    uneven = np.repeat([0, 1, 2], [1, 100, 900])
    assert np.bincount(uneven[sample_of(uneven, 41)]).tolist() == [1, 20, 20]
    assert sample_of(uneven, None).tolist() == sample_of(uneven, 5000).tolist() == list(range(1001))
