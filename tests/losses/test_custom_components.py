"""A replaced distance, and pytorch-metric-learning's distances and miners, with every loss and miner."""

import pytest
import torch
from pytorch_metric_learning import distances, reducers
from pytorch_metric_learning import losses as peer
from pytorch_metric_learning import miners as peer_miners
from torch.nn.functional import normalize

from metriclab import losses, mining
from metriclab.errors import InputError
from metriclab.mining import Batch, CrossBatchMemory, as_miner
from tests.losses.test_contract import CONFIGS, MINERS
from tests.mining.reference import build, layouts

PAIR_LOSSES = [name for name in CONFIGS if isinstance(build(CONFIGS[name]), losses.PairLoss)]


def data(seed=0, size=24):
    embeddings = torch.randn(size, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return embeddings.requires_grad_(), torch.arange(size) % 5


def value_and_gradient(total, embeddings):
    return total.detach(), torch.autograd.grad(total, embeddings)[0]


def naive(anchors, references):
    """Its own gradient is NaN wherever two rows are equal."""
    return (anchors[:, None] - references).square().sum(2).sqrt()


def poincare(anchors, references):
    a, b = (x / (1 + x.norm(dim=1, keepdim=True)) for x in (anchors, references))
    room = (1 - a.square().sum(1))[:, None] * (1 - b.square().sum(1))
    return torch.acosh(1 + 2 * (a[:, None] - b).square().sum(2) / room)


@pytest.mark.parametrize("name", PAIR_LOSSES)
def test_every_loss_and_miner_follows_the_replaced_distance(name):
    """Comparing three columns on the sphere must equal the default on those three, memory included."""

    def run(miner, view, distance):
        torch.manual_seed(0)
        (embeddings, labels), memory, rows = data(), CrossBatchMemory(30).double(), torch.arange(24)
        memory(view(data(1)[0]), labels, rows + 12, distance=distance)
        batch = memory(view(embeddings), labels, rows, distance=distance)
        return value_and_gradient(build(CONFIGS[name]).score(batch, miner).total, embeddings)

    def three_columns(a, b):
        return naive(normalize(a[:, :3]), normalize(b[:, :3]))

    for _ in layouts():
        for miner in (miner for key, miner in MINERS.items() if key != "distance_weighted"):
            wanted = run(miner, lambda x: x[:, :3], None)
            torch.testing.assert_close(run(miner, lambda x: x, three_columns), wanted)


@pytest.mark.parametrize("name", PAIR_LOSSES)
def test_duplicates_cost_no_other_pair_its_gradient(name):
    embeddings, labels = data()

    def run(distance):
        batch = Batch(embeddings[torch.arange(24) % 10 + torch.arange(24) // 20], labels, distance=distance)
        return value_and_gradient(build(CONFIGS[name]).score(batch).total, embeddings)

    torch.testing.assert_close(run(naive), run(torch.cdist))
    gradient = run(poincare)[1]
    assert gradient.isfinite().all()
    assert gradient.any()


def test_the_memory_keeps_lengths_for_a_replaced_distance_and_loads_without_its_dimension():
    (old, labels), (new, _), rows = data(), data(1), torch.arange(24)
    first, second = CrossBatchMemory(24).double(), CrossBatchMemory(24).double()
    second.load_state_dict(first.state_dict())
    first(old, labels, rows, distance=naive)
    second.load_state_dict(first.state_dict())
    batch = second(new, labels, rows + 24, step=7, distance=naive)
    torch.testing.assert_close(batch.negatives.distance, naive(new, torch.cat([new, old])))
    assert (batch.step, batch.rows.tolist()) == (7, list(range(24, 48)))


def test_tiny_and_negative_distances_keep_their_order():
    embeddings, labels = data()
    chosen = [
        mining.HardestMiner()(Batch(embeddings.float(), labels, distance=distance)).negatives.columns
        for distance in (naive, lambda a, b: naive(a, b) * 1e-6, lambda a, b: naive(a, b) - 100)
    ]
    assert chosen[0].equal(chosen[1])
    assert chosen[0].equal(chosen[2])


@pytest.mark.parametrize(
    "distance",
    [
        distances.LpDistance(p=1, normalize_embeddings=False),
        distances.CosineSimilarity(),
        distances.DotProductSimilarity(normalize_embeddings=False),
    ],
)
def test_peer_distances_give_the_peers_triplet_loss(distance):
    embeddings, labels = data()
    theirs = peer.TripletMarginLoss(0.3, distance=distance)
    wanted = value_and_gradient(theirs(embeddings, labels), embeddings)
    for loss in losses.WeightedTripletLoss(0.3), losses.as_loss(theirs):
        total = loss.score(Batch(embeddings, labels, distance=distance)).total
        torch.testing.assert_close(value_and_gradient(total, embeddings), wanted)


@pytest.mark.parametrize(
    ("loss", "miner"),
    [
        (losses.ProxyAnchorLoss(5, 6), None),
        (losses.MarginLoss(), mining.DistanceWeightedMiner()),
        (losses.MarginLoss(), peer_miners.BatchHardMiner()),
        (peer.TripletMarginLoss(), None),
        (lambda embeddings, labels: embeddings.sum(), None),
    ],
)
def test_no_part_ignores_a_replaced_distance(loss, miner):
    with pytest.raises(InputError, match="replaced distance"):
        losses.as_loss(loss).score(Batch(*data(), distance=naive), as_miner(miner))


@pytest.mark.parametrize(
    "miner",
    [
        peer_miners.TripletMarginMiner(0.4, "semihard"),
        peer_miners.TripletMarginMiner(-9),  # finds nothing
        peer_miners.BatchHardMiner(),
        peer_miners.MultiSimilarityMiner(),
        peer_miners.PairMarginMiner(1.0, 1.2),
    ],
)
def test_peer_miners_give_the_peers_values_with_either_kind_of_loss(miner):
    embeddings, labels = data()
    if len(miner(embeddings, labels)[0]):
        mining.check_miner(miner)
    for ours, theirs in [
        (losses.WeightedTripletLoss(0.3), peer.TripletMarginLoss(0.3, reducer=reducers.AvgNonZeroReducer())),
        (losses.MultiSimilarityLoss(2, 10, 0.5), peer.MultiSimilarityLoss(2, 10, 0.5)),
    ]:
        wanted = value_and_gradient(theirs(embeddings, labels, miner(embeddings, labels)), embeddings)
        for loss in ours, losses.as_loss(theirs), losses.WeightedSum({"only": theirs}):
            for _ in layouts():
                total = loss.score(Batch(embeddings, labels), as_miner(miner)).total
                torch.testing.assert_close(value_and_gradient(total, embeddings), wanted, check_dtype=False)


def test_a_peer_miner_sees_the_memory():
    def run(miner):
        (embeddings, labels), memory = data(), CrossBatchMemory(24)
        memory(data(1)[0], labels, torch.arange(24, 48))
        return losses.WeightedTripletLoss().score(memory(embeddings, labels, torch.arange(24)), miner).total

    torch.testing.assert_close(run(as_miner(peer_miners.BatchHardMiner())), run(mining.HardestMiner()))


def test_custom_miners_pass_through_and_a_function_is_a_loss():
    for miner in None, mining.HardMiner(), lambda batch: None, as_miner(peer_miners.BatchHardMiner()):
        assert as_miner(miner) is miner
    embeddings, labels = data()
    assert losses.as_loss(lambda x, y: x[y == 0].sum())(embeddings, labels) == embeddings[::5].sum()
