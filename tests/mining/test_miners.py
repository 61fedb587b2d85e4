import math

import pytest
import torch
from pytorch_metric_learning import miners as peer

from metriclab import mining
from metriclab.errors import InputError
from metriclab.mining import Batch
from tests.mining import reference
from tests.mining.reference import EXACT_MINERS, Loops, layouts, memory_for, sample


def tally(pairs, shape):
    counts = torch.zeros(shape, dtype=torch.float64)
    for pair in pairs:
        counts[pair] += 1
    return counts


@pytest.mark.parametrize("miner", EXACT_MINERS, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_pairs_and_triplet_counts_match_loops(miner, seed):
    embeddings, labels = sample(seed)
    memory = memory_for(seed, labels) if seed >= 4 else None
    loops = Loops(embeddings, labels, memory)
    near, far, triplets = loops.mine(miner)
    expected = {None: (near, far)}
    for margin, squared in (math.inf, False), (0.0, False), (0.2, False), (1.0, False), (1.0, True):
        d = (loops.d2 if squared else loops.d).tolist()
        active = [(a, p, n) for a, p, n in triplets if d[a][n] < d[a][p] + margin]
        expected[margin, squared] = [(a, p) for a, p, _ in active], [(a, n) for a, _, n in active]
    expected = {key: [tally(side, loops.d.shape) for side in sides] for key, sides in expected.items()}

    for layout in layouts():
        batch = Batch(embeddings, labels, memory)
        selection = miner(batch)
        for question, sides in expected.items():
            answer = selection.pairs() if question is None else selection.triplets(*question)
            for found, wanted in zip(answer, sides, strict=True):
                assert batch.as_matrix(found).equal(wanted), (layout, question)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (mining.SemiHardMiner(0.2), peer.TripletMarginMiner(0.2, "semihard")),
        (mining.HardMiner(), peer.TripletMarginMiner(0.2, "hard")),
        (mining.HardestMiner(), peer.BatchHardMiner()),
        (mining.MultiSimilarityMiner(0.1), peer.MultiSimilarityMiner(0.1)),
    ],
    ids=["semi_hard", "hard", "hardest", "multi_similarity"],
)
def test_pairs_match_pytorch_metric_learning(ours, theirs):
    embeddings, labels = sample(0, size=60)
    batch, indices = Batch(embeddings, labels), theirs(embeddings, labels)
    wanted = (indices[0], indices[1]), (indices[2 if len(indices) == 4 else 0], indices[-1])
    for pairs, where in zip(ours(batch).pairs(), wanted, strict=True):
        assert batch.as_matrix(pairs).equal(
            torch.zeros(60, 60).double().index_put_(where, torch.tensor(1.0).double())
        )


def test_random_draws_are_uniform_and_pairs_count_once():
    embeddings, labels = sample(0, size=7)[0], torch.tensor([0, 1, 0, 2, 0, 1, 0])
    for _ in layouts():
        batch = Batch(embeddings, labels)
        selection = mining.RandomMiner(per_anchor=4000)(batch)
        usable = (labels != 2)[:, None]
        for drawn, once, every in zip(
            selection.triplets(), selection.pairs(), (batch.positives, batch.negatives), strict=True
        ):
            allowed = batch.as_matrix(every) * usable
            uniform = allowed / allowed.sum(1, keepdim=True).clamp(min=1)
            torch.testing.assert_close(batch.as_matrix(drawn) / 4000, uniform, atol=0.03, rtol=0)
            assert batch.as_matrix(once).equal(allowed)


def test_distance_weighted_draws_follow_the_inverse_density():
    angles = torch.tensor([0.0, 0.2, 0.6, 0.9, 1.3, 2.0], dtype=torch.float64)
    embeddings = torch.nn.functional.pad(torch.stack([angles.cos(), angles.sin()], 1), (0, 2))
    labels = torch.tensor([0] * 300 + [1, 2, 3, 4, 5])  # 300 copies of one anchor make many draws
    torch.manual_seed(0)
    batch = Batch(embeddings[labels], labels)
    drawn = batch.as_matrix(mining.DistanceWeightedMiner(0.5, 1.4)(batch).triplets()[1])[:300, 300:].sum(0)

    distances = [max(0.5, 2 * math.sin(angle / 2)) for angle in angles[1:]]
    odds = torch.tensor([(d < 1.4) / (d**2 * (1 - d**2 / 4) ** 0.5) for d in distances]).double()
    assert drawn.sum() == 300 * 299
    assert drawn[-1] == 0
    torch.testing.assert_close(drawn / drawn.sum(), odds / odds.sum(), atol=0.01, rtol=0)


def test_one_duplicate_across_classes_leaves_other_anchors_their_triplets():
    torch.manual_seed(0)
    embeddings, labels = torch.randn(64, 512) + 0.5, torch.arange(64) // 4
    embeddings[4] = embeddings[0]
    batch = Batch(embeddings, labels)
    negatives = batch.as_matrix(mining.DistanceWeightedMiner(0.5, 1.4)(batch).triplets()[1])
    assert negatives.sum(1).tolist() == [3] * 64
    assert negatives[0, 4] == 3


@pytest.mark.parametrize("name", reference.config_names("miner"))
def test_every_miner_config_passes_the_public_check(name):
    config = reference.read_config("miner", name)
    for _ in layouts():
        mining.check_miner(reference.build(config))
    for corner in reference.search_corners(config):
        assert callable(reference.build(corner))


def swaps_the_kinds(batch):
    return mining.ChosenPairs(batch.negatives, batch.positives)


def chooses_nothing(batch):
    return mining.ChosenPairs(batch.positives.keep(False), batch.negatives.keep(False))


def edits_the_batch(batch):
    batch.negatives.weight[:, 0] = 0
    return mining.AllMiner()(batch)


def ignores_the_seed(batch, generator=torch.Generator()):  # noqa: B008
    coins = torch.rand(batch.negatives.weight.shape, generator=generator)
    return mining.ChosenPairs(batch.positives, batch.negatives.keep(coins < 0.5))


@pytest.mark.parametrize(
    ("miner", "complaint"),
    [
        (swaps_the_kinds, "wrong kind"),
        (chooses_nothing, "chose nothing"),
        (edits_the_batch, "changed the batch"),
        (ignores_the_seed, "same seed"),
    ],
)
def test_the_public_check_names_a_fault(miner, complaint):
    with pytest.raises(InputError, match=complaint):
        mining.check_miner(miner)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (mining.RandomMiner, {"per_anchor": 0}),
        (mining.RandomMiner, {"per_anchor": 1.5}),
        (mining.SemiHardMiner, {"margin": 0}),
        (mining.SemiHardMiner, {"margin": math.nan}),
        (mining.MultiSimilarityMiner, {"epsilon": -0.1}),
        (mining.DistanceWeightedMiner, {"max_distance": 0.4}),
    ],
)
def test_settings_out_of_range_are_refused_by_name(make, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        make(**settings)
