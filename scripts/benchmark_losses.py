"""Time each loss and miner, forward and backward, beside pytorch-metric-learning (PML).

    python scripts/benchmark_losses.py [--sizes 32 128 1024 4096] [--only semi_hard] [--device cuda]

Prints Markdown tables. Both sides get the same embeddings and class weights, and must agree in value
and gradient before they are timed. Peak memory is measured on Linux and on GPUs.
"""

import argparse
import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytorch_metric_learning
import torch
from pytorch_metric_learning import distances, reducers
from pytorch_metric_learning import losses as peer_losses
from pytorch_metric_learning import miners as peer_miners
from torch import Tensor, nn

from metriclab import losses, mining

Step = Callable[[Tensor, Tensor], Tensor]


class PeerContrastive(peer_losses.ContrastiveLoss):
    """PML's contrastive loss with each hinge squared and halved, which makes it ours."""

    def get_per_pair_loss(self, pair_dists: Tensor, pos_or_neg: str) -> Tensor:
        return super().get_per_pair_loss(pair_dists, pos_or_neg).square() / 2


@dataclass
class Case:
    loss: losses.Loss
    miner: mining.Miner | None
    peer_loss: nn.Module
    peer_miner: nn.Module | None = None
    is_random: bool = False
    largest_batch: float = float("inf")

    def ours(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        self.loss.zero_grad()
        return self.loss(embeddings, labels, self.miner)

    def peer(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        self.peer_loss.zero_grad()
        return self.peer_loss(embeddings, labels, self.peer_miner and self.peer_miner(embeddings, labels))


def cases(classes: int, dim: int, per_class: int) -> dict[str, Case]:
    def proxy(ours: type[losses.ClassLoss], peer: type[nn.Module], **options: float) -> Case:
        case = Case(ours(classes, dim), None, peer(classes, dim, **options))
        ((name, weight),) = case.peer_loss.named_parameters()
        weight.data.copy_(case.loss.weight.T if name == "W" else case.loss.weight)
        return case

    triplet, peer_triplet = losses.WeightedTripletLoss(0.2), partial(peer_losses.TripletMarginLoss, 0.2)
    similarity, peer_similarity = losses.MultiSimilarityLoss(), peer_losses.MultiSimilarityLoss()
    return {
        "triplet, all": Case(triplet, None, peer_triplet()),
        "triplet, semi_hard": Case(
            triplet,
            mining.SemiHardMiner(0.2),
            peer_triplet(),
            peer_miners.TripletMarginMiner(0.2, "semihard"),
        ),
        "triplet, hardest": Case(
            triplet, mining.HardestMiner(), peer_triplet(), peer_miners.BatchHardMiner()
        ),
        "triplet, random": Case(
            triplet, mining.RandomMiner(), peer_triplet(triplets_per_anchor=1), is_random=True
        ),
        # PML has no pull and no targets, so both sides do the push alone, with every positive a target.
        "lmnn": Case(
            losses.LMNNLoss(k=per_class - 1, mu=1.0),
            None,
            peer_triplet(distance=distances.LpDistance(power=2)),
        ),
        "contrastive": Case(losses.ContrastiveLoss(1.3), None, PeerContrastive(neg_margin=1.3)),
        "multi_similarity, all": Case(similarity, None, peer_similarity),
        "multi_similarity, mined": Case(
            similarity, mining.MultiSimilarityMiner(), peer_similarity, peer_miners.MultiSimilarityMiner()
        ),
        "supcon": Case(losses.SupConLoss(), None, peer_losses.SupConLoss(reducer=reducers.MeanReducer())),
        "margin, distance_weighted": Case(
            losses.MarginLoss(),
            mining.DistanceWeightedMiner(),
            peer_losses.MarginLoss(),
            peer_miners.DistanceWeightedMiner(),
            is_random=True,
            largest_batch=2048,  # PML's miner copies the whole matrix once for each class
        ),
        "normalized_softmax": proxy(losses.NormalizedSoftmaxLoss, peer_losses.NormalizedSoftmaxLoss),
        "cosface": proxy(losses.CosFaceLoss, peer_losses.CosFaceLoss),
        "arcface": proxy(losses.ArcFaceLoss, peer_losses.ArcFaceLoss, margin=28.6479),
        "proxy_anchor": proxy(losses.ProxyAnchorLoss, peer_losses.ProxyAnchorLoss),
    }


def clustered(size: int, dim: int, per_class: int, device: str) -> tuple[Tensor, Tensor]:
    """Half-trained embeddings: loose classes in a few strong directions, so that many triplets are active."""
    labels = torch.randperm(size) // per_class
    latent = torch.randn(size, 32)[labels] + 1.2 * torch.randn(size, 32) + 0.7
    embeddings = latent @ torch.randn(32, dim) + 3 * torch.randn(size, dim)
    return embeddings.to(device).requires_grad_(), labels.to(device)


@dataclass
class Side:
    """One library's first result, and all its timings."""

    run: Callable[[], tuple[float, Tensor, float]]

    def __post_init__(self) -> None:
        self.value, self.gradient, _ = self.run()
        self.seconds: list[float] = []

    def __str__(self) -> str:
        median = statistics.median(self.seconds)
        spread = statistics.median(abs(seconds - median) for seconds in self.seconds) / median
        return f"{median * 1e3:,.{2 if median < 0.01 else 0}f}" + (
            f" ±{spread:.0%}" if self.seconds[1:] else ""
        )


def timed(step: Step, embeddings: Tensor, labels: Tensor) -> tuple[float, Tensor, float]:
    embeddings.grad = None
    start = time.perf_counter()
    loss = step(embeddings, labels)
    loss.backward()
    value = loss.item()
    if embeddings.is_cuda:
        torch.cuda.synchronize()
    return value, embeddings.grad, time.perf_counter() - start


def reset_peak(device: str) -> None:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or what earlier rows freed would count towards this one
        Path("/proc/self/clear_refs").write_text("5")


def peak_gb(device: str) -> float:
    """The GPU's allocated memory, or the whole process's resident memory, at its highest since the reset."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    if platform.libc_ver()[0] != "glibc":
        return float("nan")
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def compare(name: str, case: Case, data: tuple[Tensor, Tensor], options: argparse.Namespace) -> float:
    """Print one row, and return how many times faster we are."""
    sides, peaks = [], []
    for step in case.ours, case.peer:
        reset_peak(options.device)
        sides.append(Side(partial(timed, step, *data)))
        peaks.append(peak_gb(options.device))
    ours, peer = sides
    if case.is_random:
        repeats = range(512 // len(data[1]))
        values = [statistics.mean([side.value, *(side.run()[0] for _ in repeats)]) for side in sides]
        agree = abs(values[0] / values[1] - 1) < 0.2
    else:
        # A triplet within rounding of its margin may fall either way, which moves the gradient a little.
        error = (ours.gradient - peer.gradient).norm() / peer.gradient.norm()
        agree = abs(ours.value / peer.value - 1) < 1e-3 and error < 1e-2
    if not agree:
        raise SystemExit(f"{name}: the answers differ ({ours.value} and {peer.value}).")

    for _ in range(3):  # in turns, so that a slow moment of the machine falls on both
        for side in sides:
            if sum(side.seconds) > options.patience:
                continue
            deadline = time.perf_counter() + options.seconds / 3
            side.seconds.append(side.run()[2])
            while time.perf_counter() < deadline:
                side.seconds.append(side.run()[2])
    ratio = statistics.median(peer.seconds) / statistics.median(ours.seconds)
    cells = name, len(data[1]), ours, peer, f"{ratio:.1f}×", *(f"{peak:.1f}" for peak in peaks)
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return ratio


def beyond_the_peer(options: argparse.Namespace) -> None:
    """The sizes at which listing triplets needs tens of gigabytes."""
    loss, miner = losses.WeightedTripletLoss(), mining.SemiHardMiner()
    memory = mining.CrossBatchMemory(16384, options.dim).to(options.device)
    embeddings, labels = clustered(16384, options.dim, options.per_class, options.device)
    for rows in torch.arange(16384, device=options.device).split(128):
        memory(embeddings.detach()[rows], labels[rows], rows)
    works: dict[str, tuple[Step, tuple[Tensor, Tensor]]] = {
        "batch 128 against a memory of 16,384": (
            lambda x, y: loss.score(memory(x, y, rows), miner).total,
            (embeddings.detach()[rows].requires_grad_(), labels[rows]),
        ),
        "batch 8192": (
            partial(loss, miner=miner),
            clustered(8192, options.dim, options.per_class, options.device),
        ),
    }
    print("\n| Semi-hard triplet loss | ms | Peak GB |\n|---|--:|--:|")
    for name, (step, data) in works.items():
        reset_peak(options.device)
        side = Side(partial(timed, step, *data))
        side.seconds = [side.run()[2] for _ in range(3)]
        print(f"| {name} | {side} | {peak_gb(options.device):.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=[32, 128, 1024, 4096], help="batch sizes")
    parser.add_argument("--dim", type=int, default=512)
    parser.add_argument("--per-class", type=int, default=4)
    parser.add_argument("--classes", type=int, default=1024, help="for the losses that score classes")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--seconds", type=float, default=0.2, help="the least time spent on each side of a row"
    )
    parser.add_argument("--patience", type=float, default=1.5, help="no further turn after this many seconds")
    options = parser.parse_args()
    torch.manual_seed(0)

    peer_version = pytorch_metric_learning.__version__
    print(f"torch {torch.__version__}, PML {peer_version}, {torch.get_num_threads()} threads")
    if not options.only:
        beyond_the_peer(options)
    print("\n| Loss, miner | Batch | Ours, ms | PML, ms | Faster | Ours, GB | PML, GB |\n|---|" + "--:|" * 6)
    ratios = []
    for size in options.sizes:
        data = clustered(size, options.dim, options.per_class, options.device)
        classes = max(options.classes, int(data[1].max()) + 1)
        for name, case in cases(classes, options.dim, options.per_class).items():
            if re.search(options.only, name) and size <= case.largest_batch:
                case.loss.to(options.device)
                case.peer_loss.to(options.device)
                ratio = compare(name, case, data, options)
                if name not in ("triplet, all", "triplet, semi_hard", "lmnn"):
                    ratios.append(ratio)
    if ratios:
        print(
            f"\nWithout the three rows that count triplets: {statistics.geometric_mean(ratios):.1f}× in the "
            f"geometric mean, and {min(ratios):.1f}× at the least."
        )


if __name__ == "__main__":
    main()
