import numpy as np

from metriclab.experiments import experiment
from metriclab.experiments.start import sample_of


def test_a_sample_takes_images_in_fours_from_as_many_classes_as_it_can():
    many = np.random.default_rng(0).permutation(np.repeat(np.arange(500), 5))
    assert sorted(set(np.bincount(many[sample_of(many, 400)]))) == [0, 4]
    uneven = np.repeat([0, 1, 2], [1, 100, 900])
    assert np.bincount(uneven[sample_of(uneven, 41)]).tolist() == [1, 20, 20]
    assert sample_of(uneven, None).tolist() == sample_of(uneven, 5000).tolist() == list(range(1001))


def test_every_proxy_starts_at_its_class_however_small_the_sample(train, vectors, monkeypatch):
    seen = []
    monkeypatch.setattr(experiment, "point_at_class_means", lambda *args: seen.append(args))
    train(*vectors, "loss=normalized_softmax", "head.fit_images=8", "trainer.max_steps=0")
    ((proxies, _, labels),) = seen
    assert labels.unique().tolist() == list(range(len(proxies)))
