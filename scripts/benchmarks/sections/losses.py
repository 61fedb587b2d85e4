"""Each loss and miner, forward and backward."""

from functools import partial
from statistics import geometric_mean, mean

import torch
from pytorch_metric_learning import distances, miners, reducers
from pytorch_metric_learning import losses as pml
from torch import Tensor, nn

from metriclab import losses, mining

from ..harness import Bench, Side, close

COUNTING = ("triplet, all", "triplet, semi_hard", "triplet, hard", "lmnn")
RANDOM = ("triplet, random", "margin, distance_weighted")
# Batch, dimensions, images a class, and classes for the losses that score them.
SHAPES = [*((batch, 512, 4, 1024) for batch in (32, 128, 1024, 4096)), (512, 128, 8, 100)]


class SquaredContrastive(pml.ContrastiveLoss):
    """PML's contrastive loss with each hinge squared and halved, which makes it ours."""

    def get_per_pair_loss(self, pair_dists: Tensor, pos_or_neg: str) -> Tensor:
        return super().get_per_pair_loss(pair_dists, pos_or_neg).square() / 2


def cases(dim: int, per_class: int, classes: int) -> dict[str, tuple]:
    """Our loss and miner, and then PML's."""

    def proxy(name: str, *settings: float, **options: float) -> tuple:
        ours = getattr(losses, name)(classes, dim, *settings)
        theirs = getattr(pml, name)(classes, dim, **options)
        ((key, weight),) = theirs.named_parameters()
        weight.data.copy_(ours.weight.T if key == "W" else ours.weight)
        return ours, None, theirs, None

    triplet, theirs = losses.WeightedTripletLoss(0.2), partial(pml.TripletMarginLoss, 0.2)
    similarity, band = losses.MultiSimilarityLoss(beta=50), partial(miners.TripletMarginMiner, 0.2)
    mined = mining.MultiSimilarityMiner(0.1), pml.MultiSimilarityLoss(), miners.MultiSimilarityMiner()
    weighted = mining.DistanceWeightedMiner(0.5, 1.4), pml.MarginLoss(), miners.DistanceWeightedMiner()
    # PML has no pull and no targets, so both sides do the push alone, with every positive a target.
    push = losses.LMNNLoss(k=per_class - 1, mu=1.0, margin=0.2)
    return {
        "triplet, all": (triplet, None, theirs(), None),
        "triplet, semi_hard": (triplet, mining.SemiHardMiner(0.2), theirs(), band("semihard")),
        "triplet, hard": (triplet, mining.HardMiner(), theirs(), band("hard")),
        "triplet, hardest": (triplet, mining.HardestMiner(), theirs(), miners.BatchHardMiner()),
        "triplet, random": (triplet, mining.RandomMiner(1), theirs(triplets_per_anchor=1), None),
        "lmnn": (push, None, theirs(distance=distances.LpDistance(power=2)), None),
        "contrastive": (losses.ContrastiveLoss(1.3), None, SquaredContrastive(neg_margin=1.3), None),
        "multi_similarity, all": (similarity, None, pml.MultiSimilarityLoss(), None),
        "multi_similarity, mined": (similarity, *mined),
        "supcon": (losses.SupConLoss(), None, pml.SupConLoss(reducer=reducers.MeanReducer()), None),
        "margin, distance_weighted": (losses.MarginLoss(0.2), *weighted),
        "normalized_softmax": proxy("NormalizedSoftmaxLoss", 20),
        "cosface": proxy("CosFaceLoss", 0.35, 64),
        "arcface": proxy("ArcFaceLoss", 0.5, 64, margin=28.6479),
        "proxy_anchor": proxy("ProxyAnchorLoss", 0.1, 32),
    }


def clustered(size: int, dim: int, per_class: int, device: str) -> tuple[Tensor, Tensor]:
    """Half-trained embeddings: loose classes in a few strong directions, so that many triplets are active."""
    labels = torch.randperm(size) // per_class
    latent = torch.randn(size, 32)[labels] + 1.2 * torch.randn(size, 32) + 0.7
    embeddings = latent @ torch.randn(32, dim) + 3 * torch.randn(size, dim)
    return embeddings.to(device).requires_grad_(), labels.to(device)


def step(loss: nn.Module, miner: object, x: Tensor, y: Tensor) -> tuple[float, Tensor]:
    x.grad = None
    loss.zero_grad()
    value = loss(x, y, miner if isinstance(loss, losses.Loss) else miner and miner(x, y))
    value.backward()
    return value.item(), x.grad


def same(ours: tuple[float, Tensor], theirs: tuple[float, Tensor]) -> str:
    # A triplet within rounding of its margin may fall either way, which moves the gradient a little.
    close(ours[1].cpu(), theirs[1].cpu(), 1e-2)
    return close(ours[0], theirs[0], 1e-3)


def same_mean(sides: list[Side], draws: int, *_: object) -> str:
    return close(*(mean(side()[0] for _ in range(draws)) for side in sides), 0.2)


def run(bench: Bench) -> None:
    bench.use_gpu()
    torch.manual_seed(0)
    ratios, device = [], bench.device
    for batch, dim, per_class, classes in SHAPES[:1] if bench.quick else SHAPES:
        data = clustered(batch, dim, per_class, device)
        for name, (loss, miner, their_loss, their_miner) in cases(dim, per_class, classes).items():
            ours = partial(step, loss.to(device), miner, *data)
            theirs = partial(step, their_loss.to(device), their_miner, *data)
            # PML's distance-weighted miner copies the whole matrix once for each class.
            peers = {} if "distance_weighted" in name and batch > 2048 else {"PML": theirs}
            check = partial(same_mean, [ours, theirs], 1 + 512 // batch) if name in RANDOM else same
            found = bench.compare(f"{name}: {batch} × {dim}", ours, peers, check, turns=11, limit=2)
            ratios += found * (name not in COUNTING)
    summary = f"{geometric_mean(ratios):.2f}× in the geometric mean, and {min(ratios):.2f}× at the least"
    bench.notes.append(f"Without the rows that count triplets: {summary}.")

    size = 256 if bench.quick else 8192
    loss, miner = losses.WeightedTripletLoss(0.2), mining.SemiHardMiner(0.2)
    ours = partial(step, loss, miner, *clustered(size, 512, 4, device))
    bench.compare(f"triplet, semi_hard: {size} × 512", ours, {}, None)
    memory, (x, y) = mining.CrossBatchMemory(2 * size, 512).to(device), clustered(2 * size, 512, 4, device)
    for rows in torch.arange(2 * size, device=device).split(128):
        memory(x.detach()[rows], y[rows], rows)
    x, y = x.detach()[rows].requires_grad_(), y[rows]
    work = f"triplet, semi_hard: 128 against a memory of {2 * size}"
    bench.compare(work, lambda: loss.score(memory(x, y, rows), miner).total.backward(), {}, None)
