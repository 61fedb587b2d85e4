from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from metriclab.errors import InputError
from metriclab.samplers import StochasticClassSampler


class World:
    """Classes of the given sizes, their embeddings, and a count of how many were asked for."""

    def __init__(self, sizes, seed=0, dim=8):
        generator = torch.Generator().manual_seed(seed)
        self.labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
        self.signatures = 3 * torch.randn(len(sizes), dim, generator=generator)
        noise = torch.randn(len(self.labels), dim, generator=generator)
        self.embeddings = normalize(self.signatures[self.labels] + noise)
        self.embedded = 0

    def embed(self, rows):
        self.embedded += len(rows)
        return self.embeddings[rows].clone()

    def sampler(self, batch_size=24, **settings):
        sampler = StochasticClassSampler(self.labels, batch_size, **settings)
        sampler.connect(self.embed, SimpleNamespace(proxies=self.signatures))
        sampler(1000)  # the first batch fills the bank
        return sampler

    def closest(self, anchors, candidates, count):
        """A plain loop: the `count` keys whose vectors have the largest cosine with any anchor."""
        scores = {}
        for key, vector in candidates.items():
            scores[key] = max(
                float(self.embeddings[row].double() @ normalize(vector.double(), dim=0)) for row in anchors
            )
        return sorted(scores, key=lambda key: -scores[key])[:count]

    def pools(self, anchors, classes, instances):
        others = {label: self.signatures[label] for label in set(self.labels) - {self.labels[anchors[0]]}}
        class_pool = self.closest(anchors, others, classes)
        members = {row: self.embeddings[row] for row, label in enumerate(self.labels) if label in class_pool}
        assert len(class_pool) < len(others) and instances < len(members), "both pools must really cut"
        return class_pool, self.closest(anchors, members, instances)


@pytest.mark.parametrize("seed", range(4))
def test_each_pool_matches_a_plain_loop(seed):
    world = World([12] * 60, seed)
    sampler = world.sampler(per_class=4, beta=2)
    anchors = np.flatnonzero(world.labels == seed)[:4]
    classes, instances = world.pools(anchors, classes=3 * (24 // 4 - 1), instances=2 * 20)
    found = sampler.class_pool(world.embeddings[anchors], seed, alpha=3, num_others=20)
    assert found.tolist() == classes
    assert sampler.instance_pool(world.embeddings[anchors], found, 20, world.embed).tolist() == instances


@pytest.mark.parametrize("features", ["bank", "fresh"])
def test_a_batch_is_its_anchors_and_uniform_draws_from_the_instance_pool(features):
    world = World([12] * 60)
    sampler = world.sampler(features=features, per_class=4, alphas=[3], beta=2)
    places = []
    for step in range(20):
        batch = sampler(step)[0]
        assert len(set(batch)) == 24
        assert len(set(world.labels[batch[:4]])) == 1
        pool = world.pools(batch[:4], classes=15, instances=40)[1]
        places += [pool.index(row) for row in batch[4:]]
    assert set(places) == set(range(40))
    assert np.mean(places) == pytest.approx(19.5, abs=2)


def test_anchor_classes_and_alphas_are_drawn_from_all():
    world = World([1] + [6] * 30)
    sampler = world.sampler(12, features="fresh", per_class=4)
    anchors, pool_sizes = Counter(), set()
    for step in range(300):
        world.embedded = 0
        anchors[world.labels[sampler(step)[0, 0]]] += 1
        pool_sizes.add(round((world.embedded - 4) / 12))  # α (K − 1) classes of 6, and K − 1 = 2
    assert set(anchors) == set(range(1, 31))  # never the class with no positive
    assert pool_sizes == {3, 4, 5}


def test_class_level_mining_draws_from_whole_classes():
    world = World([12] * 60)
    sampler = world.sampler(per_class=4, beta=None)
    assert len(sampler.instance_pool(world.embeddings[:4], np.array([1, 2, 3]), 2, world.embed)) == 36


@pytest.mark.parametrize("sizes", [[2] * 40, [2, 3], [1, 1, 1, 30], [3] + [1] * 50])
def test_small_classes_still_fill_the_batch(sizes):
    world = World(sizes)
    sampler = world.sampler(per_class=10, alphas=[1])
    for step in range(5):
        batch = sampler(step)[0]
        anchor_size = sizes[world.labels[batch[0]]]
        assert len(batch) == 24
        assert len(set(batch)) == min(24, sum(sizes) - max(0, anchor_size - 10))


def test_signatures_start_at_the_class_means():
    world = World([5] * 10)
    world.sampler()
    mean = world.embeddings[world.labels == 7].mean(0)
    torch.testing.assert_close(normalize(world.signatures)[7], normalize(mean, dim=0))


def test_the_bank_embeds_nothing_more_and_refreshes_the_stalest_rows():
    world = World([12] * 20)
    sampler = world.sampler(refresh_every=5)
    world.embedded, seen = 0, set(np.flatnonzero(sampler.last_chosen >= 0))
    for step in range(20):
        lines = sampler(step)
        seen |= set(lines[0])
        assert len(lines) == (2 if step % 5 == 4 else 1)
        if len(lines) == 2:
            assert len(set(lines[1]) - seen) == min(24, 240 - len(seen))
            seen |= set(lines[1])
    assert world.embedded == 0
    sampler.observe(np.array([7, 3]), torch.eye(8)[:2])
    assert torch.equal(sampler.bank[[7, 3]], torch.eye(8)[:2])


def test_at_the_scale_of_sop_both_pools_stay_small():
    world = World([5] * 11_318, dim=16)
    sampler = world.sampler(64, features="fresh", beta=2)
    world.embedded = 0
    batch = sampler(0)[0]
    assert len(set(batch)) == 64
    assert world.embedded <= 4 + 5 * 15 * 5
    assert np.mean(np.bincount(world.labels[batch])[world.labels[batch]] > 1) > 0.6  # most have a positive


@pytest.mark.parametrize(
    "settings", [{"per_class": 13}, {"alphas": []}, {"beta": 0.5}, {"lag": 0}, {"features": "new"}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        World([4] * 4).sampler(**settings)
