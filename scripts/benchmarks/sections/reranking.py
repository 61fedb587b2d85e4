"""k-reciprocal re-ranking beside torchreid's, on synthetic clusters of Market-1501's size."""

import runpy
from functools import partial
from importlib.metadata import distribution

import numpy as np

from metriclab import evaluate

from ..harness import Bench, close
from .evaluation import clusters


def run(bench: Bench) -> None:
    # The package needs OpenCV to import, and this one file needs only NumPy.
    file = distribution("torchreid").locate_file("torchreid/reid/utils/rerank.py")
    re_ranking = runpy.run_path(str(file))["re_ranking"]
    count, size, classes = (100, 500, 25) if bench.quick else (3_368, 15_913, 750)
    vectors, labels = clusters(count + size, classes, 512, 3.0)
    cameras = np.random.default_rng(0).integers(6, size=len(labels))
    protocol = {"cameras": cameras[:count], "gallery_cameras": cameras[count:]}
    score = partial(evaluate, labels=labels[:count], gallery_labels=labels[count:], **protocol)

    def distances() -> np.ndarray:
        return np.sqrt(np.maximum(2 - 2 * vectors @ vectors.T, 0))

    def peer(matrix: np.ndarray) -> np.ndarray:
        return re_ranking(matrix[:count, count:], matrix[:count, :count], matrix[count:, count:])

    def check(ours: dict, theirs: np.ndarray) -> str:
        return close(ours["reranked_map"], score(theirs, metric="precomputed")["map"])

    work = f"{count:,} × {size:,}, from"
    ours = partial(score, vectors[:count], gallery=vectors[count:], rerank="k_reciprocal")
    bench.compare(f"{work} 512 dimensions", ours, {"torchreid": lambda: peer(distances())}, check)
    matrix = distances()
    ours = partial(score, matrix, metric="precomputed", rerank="k_reciprocal")
    bench.compare(f"{work} distances", ours, {"torchreid": partial(peer, matrix)}, check)
