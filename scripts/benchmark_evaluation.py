"""Time `metriclab.evaluate` beside pytorch-metric-learning, and check that both give the same scores.

    python scripts/benchmark_evaluation.py small cub inshop sop
    python scripts/benchmark_evaluation.py six-classes --peers

Every entry runs in a fresh process, on the same synthetic clusters. Memory is the rise in the process's
peak beyond its input and its first imports. The peer needs about 7 GB at SOP's size.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context

import numpy as np

PEER_NAMES = {
    "recall@1": "precision_at_1",
    "r_precision": "r_precision",
    "map@r": "mean_average_precision_at_r",
}


@dataclass(frozen=True)
class Size:
    rows: int
    classes: int
    dimensions: int = 512
    noise: float = 2.3
    queries: int = 0  # of the rows; 0 is leave-one-out
    calls: int = 1


SIZES = {
    "small": Size(1_000, 50, 128, noise=1.8, calls=9),
    "cub": Size(5_924, 100, noise=3.2, calls=5),
    "cars": Size(8_131, 98, 384, noise=3.0, calls=5),
    "cifar": Size(10_000, 10, 128, noise=2.5, calls=2),
    "inshop": Size(26_830, 3_985, queries=14_218, calls=2),
    "sop": Size(60_502, 11_316),
    "six-classes": Size(120_000, 6, noise=4.0),
    **{f"sop-x{times}": Size(60_502 * times, 11_316 * times) for times in (2, 4, 10)},
}


def make_data(size: Size) -> list[np.ndarray]:
    """Unit vectors round class centres, in random order, made in pieces so that they set no memory peak."""
    random = np.random.default_rng(0)
    spare = random.integers(size.classes, size=size.rows - 2 * size.classes)
    labels = random.permutation(np.concatenate([np.arange(size.classes).repeat(2), spare]))
    vectors = np.empty((size.rows, size.dimensions), np.float32)
    for rows in np.split(labels.argsort(), np.bincount(labels).cumsum()[:-1]):
        centre = random.normal(size=size.dimensions)
        for piece in np.array_split(rows, 1 + len(rows) // 500):
            points = centre + size.noise * random.normal(size=(len(piece), size.dimensions))
            vectors[piece] = points / np.linalg.norm(points, axis=1, keepdims=True)
    cut = size.queries
    return [vectors[:cut], labels[:cut], vectors[cut:], labels[cut:]] if cut else [vectors, labels]


def ours(settings: dict) -> Callable[..., dict]:
    from metriclab import evaluate

    return lambda *data: evaluate(*data, **settings)


def peer(search: str) -> Callable[..., dict]:
    """The peer with only the three shared metrics, the shortest lists that they allow, and no clustering."""
    import faiss
    import torch
    from pytorch_metric_learning.distances import DotProductSimilarity
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    from pytorch_metric_learning.utils.inference import CustomKNN, FaissKNN

    searches = {
        "faiss": FaissKNN(index_init_fn=faiss.IndexFlatIP),
        "torch": CustomKNN(DotProductSimilarity(normalize_embeddings=False), batch_size=1024),
    }
    calculator = AccuracyCalculator(
        tuple(PEER_NAMES.values()), k="max_bin_count", device=torch.device("cpu"), knn_func=searches[search]
    )

    def score(*data: np.ndarray) -> dict:
        scores = calculator.get_accuracy(*data)
        return {name: scores[theirs] for name, theirs in PEER_NAMES.items()}

    return score


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def measure(size: Size, build: Callable, argument: object) -> tuple[list[float], float, dict]:
    score, data = build(argument), make_data(size)
    before, seconds = peak_megabytes(), []
    for _ in range(size.calls):
        start = time.perf_counter()
        scores = score(*data)
        seconds.append(time.perf_counter() - start)
    return seconds, peak_megabytes() - before, scores


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sizes", nargs="+", choices=SIZES)
    parser.add_argument("--peers", nargs="*", choices=["faiss", "torch"], default=["faiss", "torch"])
    parser.add_argument("--routes", nargs="+", default=["auto"])
    parser.add_argument("--ks", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--extras", nargs="+", default=[])
    parser.add_argument("--dimensions", type=int, help="in place of the size's own")
    parser.add_argument("--noise", type=float, help="in place of the size's own")
    args = parser.parse_args()

    settings = {"ks": sorted({1, *args.ks}), "extras": args.extras}
    entries = {f"metriclab, {route}": (ours, settings | {"route": route}) for route in args.routes}
    entries |= {f"peer, {search}": (peer, search) for search in args.peers}
    changes = {name: getattr(args, name) for name in ("dimensions", "noise") if getattr(args, name)}
    for name in args.sizes:
        size = replace(SIZES[name], **changes)
        print(f"\n{name}: {size.rows:,} × {size.dimensions}, {size.classes:,} classes")
        print(f"{'':18}{'first s':>9}{'best s':>9}{'ratio':>7}{'MB':>7}{'recall@1':>10}{'map@r':>10}")
        reference = None
        for entry, arguments in entries.items():
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
                seconds, megabytes, scores = process.submit(measure, size, *arguments).result()
            reference = reference or (min(seconds), scores)
            print(
                f"{entry:18}{seconds[0]:9.3f}{min(seconds):9.3f}{min(seconds) / reference[0]:7.1f}"
                f"{megabytes:7.0f}{scores['recall@1']:10.6f}{scores['map@r']:10.6f}",
                flush=True,
            )
            # The peer's float32 may order a few near-ties differently.
            if any(abs(scores[key] - reference[1][key]) > 1e-4 for key in PEER_NAMES):
                sys.exit(f"The scores differ: {scores} and {reference[1]}")


if __name__ == "__main__":
    main()
