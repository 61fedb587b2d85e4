"""Every loss against plain float64 loops and against pytorch-metric-learning, in value and gradient."""

import math
from functools import partial

import pytest
import torch
from pytorch_metric_learning import distances, reducers
from pytorch_metric_learning import losses as peer
from pytorch_metric_learning import miners as peer_miners

from metriclab import losses, mining
from tests.mining.reference import CLASSES, DIM, EXACT_MINERS, Loops, layouts, memory_for, sample


def mean(terms):
    return sum(terms) / max(len(terms), 1)


def log_one_plus(exponents):
    return torch.log1p(sum(exponent.exp() for exponent in exponents)) if exponents else 0


def of_anchor(pairs, anchor):
    return [pair for pair in pairs if pair[0] == anchor]


def triplet(loss, loops, miner):
    hinges = [loops.d[a, p] + loss.margin - loops.d[a, n] for a, p, n in loops.mine(miner)[2]]
    return mean([hinge for hinge in hinges if hinge > 0])


def lmnn(loss, loops, miner):
    d2 = loops.d2
    targets = [sorted(ps, key=d2[a].tolist().__getitem__)[: loss.k] for a, ps in enumerate(loops.positives)]
    pull = mean([d2[a, p] for a, ps in enumerate(targets) for p in ps])
    hinges = [loss.margin + d2[a, p] - d2[a, n] for a, p, n in loops.mine(miner, targets)[2]]
    return (1 - loss.mu) * pull + loss.mu * mean([hinge for hinge in hinges if hinge > 0])


def contrastive(loss, loops, miner):
    near, far, _ = loops.mine(miner)
    pushes = [(loss.margin - loops.d[pair]) ** 2 for pair in far if loops.d[pair] < loss.margin]
    return mean([loops.d2[pair] for pair in near]) / 2 + mean(pushes) / 2


def caffe_contrastive(loss, loops, miner):
    near, far, _ = loops.mine(miner)
    if not near + far:
        return 0
    a, b = zip(*near, *far, strict=True)
    similar = torch.tensor([1] * len(near) + [0] * len(far))
    return losses.caffe.contrastive_loss(
        loops.unit[list(a)], loops.references[list(b)], similar, loss.margin, loss.legacy_version
    )


def margin(loss, loops, miner):
    beta, terms = loss.beta.double() if torch.is_tensor(loss.beta) else loss.beta, []
    for a, p, n in loops.mine(miner)[2]:
        terms += [loops.d[a, p] - beta + loss.margin, beta + loss.margin - loops.d[a, n]]
    return mean([term for term in terms if term > 0])


def multi_similarity(loss, loops, miner):
    near, far, _ = loops.mine(miner)
    return mean(
        [
            log_one_plus([-loss.alpha * (loops.s[pair] - loss.base) for pair in of_anchor(near, a)])
            / loss.alpha
            + log_one_plus([loss.beta * (loops.s[pair] - loss.base) for pair in of_anchor(far, a)])
            / loss.beta
            for a in range(len(loops.labels))
        ]
    )


def supcon(loss, loops, miner):
    near, far, _ = loops.mine(miner)
    odds, terms = (loops.s / loss.temperature).exp(), []
    for a in range(len(loops.labels)):
        if of_anchor(near, a) and of_anchor(far, a):
            total = sum(odds[pair] for pair in of_anchor(near + far, a))
            terms.append(mean([-(odds[pair] / total).log() for pair in of_anchor(near, a)]))
    return mean(terms)


def assert_same(found, wanted, found_inputs, wanted_inputs=None, tolerance=1e-9):
    wanted_inputs = wanted_inputs or found_inputs
    wanted = wanted + 0 * wanted_inputs[0].sum()
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(
        torch.autograd.grad(found, found_inputs),
        torch.autograd.grad(wanted, wanted_inputs, retain_graph=True, materialize_grads=True),
        atol=tolerance,
        rtol=tolerance,
    )


@pytest.mark.parametrize("miner", EXACT_MINERS, ids=str)
@pytest.mark.parametrize(
    ("loss", "definition"),
    [
        (losses.WeightedTripletLoss(0.2), triplet),
        (losses.WeightedTripletLoss(1.0), triplet),
        (losses.LMNNLoss(k=2, mu=0.3, margin=1.0), lmnn),
        (losses.ContrastiveLoss(1.0), contrastive),
        (losses.CaffeContrastiveLoss(1.5), caffe_contrastive),
        (losses.CaffeContrastiveLoss(1.5, legacy_version=True), caffe_contrastive),
        (losses.MarginLoss(0.25, 1.25, learn_beta=True).double(), margin),
        (losses.MultiSimilarityLoss(), multi_similarity),
        (losses.SupConLoss(), supcon),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_pair_losses_match_loops(loss, definition, miner):
    for seed in range(4):
        embeddings, labels = sample(seed, size=10)
        memory = memory_for(seed, labels) if seed >= 2 else None
        wanted = definition(loss, Loops(embeddings.requires_grad_(), labels, memory), miner)
        for _ in layouts():
            found = loss.score(mining.Batch(embeddings, labels, memory), miner).total
            assert_same(found, wanted, [embeddings, *loss.parameters()])


@pytest.mark.parametrize("miner", [mining.RandomMiner(3), mining.DistanceWeightedMiner()], ids=str)
def test_the_triplet_loss_scores_the_very_triplets_that_were_drawn(miner):
    embeddings, labels = sample(0)
    d = Loops(embeddings.requires_grad_(), labels).d
    for _ in layouts():
        batch = mining.Batch(embeddings, labels)
        drawn = miner(batch)
        slots = (drawn.positives.weight * drawn.negatives.weight).nonzero().tolist()
        hinges = [
            d[a, drawn.positives.columns[a, k]] + 0.2 - d[a, drawn.negatives.columns[a, k]] for a, k in slots
        ]
        found = losses.WeightedTripletLoss(0.2).score(batch, lambda _, drawn=drawn: drawn).total
        assert found > 0
        assert_same(found, mean([hinge for hinge in hinges if hinge > 0]), [embeddings])


def softmax_with(target):
    def definition(loss, s, labels):
        terms = []
        for row, label in zip(s, labels, strict=True):
            odds = [(loss.scale * (target(x) if c == label else x)).exp() for c, x in enumerate(row)]
            terms.append(-(odds[label] / sum(odds)).log())
        return mean(terms)

    return definition


def arc(cosine):
    return (cosine.acos() + 0.5).cos() if cosine.acos() + 0.5 <= math.pi else cosine - 0.5 * math.sin(0.5)


def proxy_anchor(loss, s, labels):
    def side(c, members, sign):
        rows = [i for i, label in enumerate(labels) if (label == c) == members]
        return log_one_plus([loss.scale * (sign * s[i, c] + loss.margin) for i in rows])

    return mean([side(c, True, -1) for c in set(labels)]) + mean(
        [side(c, False, 1) for c in range(s.shape[1])]
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("make", "definition", "make_peer"),
    [
        (
            partial(losses.NormalizedSoftmaxLoss, scale=20),
            softmax_with(lambda x: x),
            peer.NormalizedSoftmaxLoss,
        ),
        (
            partial(losses.CosFaceLoss, margin=0.35, scale=64),
            softmax_with(lambda x: x - 0.35),
            peer.CosFaceLoss,
        ),
        (
            partial(losses.ArcFaceLoss, margin=0.5, scale=64),
            softmax_with(arc),
            lambda *sizes: peer.ArcFaceLoss(*sizes, math.degrees(0.5)),
        ),
        (partial(losses.ProxyAnchorLoss, scale=32), proxy_anchor, peer.ProxyAnchorLoss),
    ],
    ids=["normalized_softmax", "cosface", "arcface", "proxy_anchor"],
)
def test_proxy_losses_match_loops_and_pytorch_metric_learning(make, definition, make_peer, seed):
    embeddings, labels = sample(seed)
    loss, theirs = make(CLASSES + 2, DIM).double(), make_peer(CLASSES + 2, DIM).double()
    loss.weight.data[labels[0]] = 0.1 - embeddings[0]  # an angle that the margin takes past 180°
    inputs = [embeddings.requires_grad_(), loss.weight]
    s = torch.cosine_similarity(embeddings[:, None], loss.weight, dim=2)
    assert_same(loss(embeddings, labels), definition(loss, s, labels.tolist()), inputs)

    ((name, weight),) = theirs.named_parameters()
    weight.data = loss.weight.data.T if name == "W" else loss.weight.data
    assert_same(loss(embeddings, labels), theirs(embeddings, labels), [embeddings], tolerance=1e-6)


@pytest.mark.parametrize(
    ("miner", "peer_miner"),
    [
        (None, lambda *_: None),
        (mining.SemiHardMiner(0.3), peer_miners.TripletMarginMiner(0.3, "semihard")),
        (mining.HardestMiner(), peer_miners.BatchHardMiner()),
        (mining.MultiSimilarityMiner(0.1), peer_miners.MultiSimilarityMiner()),
    ],
    ids=["all", "semi_hard", "hard", "multi_similarity"],
)
@pytest.mark.parametrize(
    ("loss", "theirs"),
    [
        (losses.WeightedTripletLoss(0.2), peer.TripletMarginLoss(0.2)),
        (losses.MultiSimilarityLoss(beta=50), peer.MultiSimilarityLoss()),
        (losses.SupConLoss(), peer.SupConLoss()),
        (losses.MarginLoss(0.2), peer.MarginLoss()),
    ],
    ids=["triplet", "multi_similarity", "supcon", "margin"],
)
def test_pair_losses_match_pytorch_metric_learning(loss, theirs, miner, peer_miner):
    embeddings, labels = sample(0, size=60)
    wanted = theirs(embeddings.requires_grad_(), labels, peer_miner(embeddings, labels))
    assert_same(loss(embeddings, labels, miner), wanted, [embeddings], tolerance=1e-6)


def test_the_lmnn_push_is_the_squared_triplet_loss_when_all_positives_are_targets():
    embeddings, labels = sample(0, size=60)
    theirs = peer.TripletMarginLoss(
        0.2, distance=distances.LpDistance(power=2), reducer=reducers.AvgNonZeroReducer()
    )
    wanted = theirs(embeddings.requires_grad_(), labels)
    assert_same(
        losses.LMNNLoss(k=100, mu=1.0, margin=0.2)(embeddings, labels), wanted, [embeddings], tolerance=1e-6
    )
