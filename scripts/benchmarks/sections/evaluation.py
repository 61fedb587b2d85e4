"""Exact retrieval scores, on synthetic clusters of the usual benchmarks' sizes."""

import json
from functools import partial

import numpy as np
import torch

from metriclab import evaluate

from .. import peers
from ..harness import Bench, close, command, script

# Rows, classes, dimensions, noise, and how many rows are queries. Then the peer's best searches.
SIZES = {
    "Small": ((1_000, 50, 128, 1.8), ["FAISS", "torch"]),
    "CUB": ((5_924, 100, 512, 3.2), ["FAISS", "torch"]),
    "Cars": ((8_131, 98, 384, 3.0), ["FAISS"]),
    "CIFAR-10": ((10_000, 10, 128, 2.5), ["torch"]),
    "In-Shop": ((26_830, 3_985, 512, 2.3, 14_218), ["torch"]),
    "SOP": ((60_502, 11_316, 512, 2.3), ["FAISS"]),
}


def clusters(rows: int, classes: int, dim: int, noise: float, queries: int = 0) -> list[np.ndarray]:
    """Unit vectors round class centres, and their labels. With `queries`, the rest are a gallery."""
    random = np.random.default_rng(0)
    spare = random.integers(classes, size=rows - 2 * classes)
    labels = random.permutation(np.concatenate([np.arange(classes).repeat(2), spare]))
    vectors = noise * random.standard_normal((rows, dim), np.float32)
    vectors += random.standard_normal((classes, dim), np.float32)[labels]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    if queries:
        return [vectors[:queries], labels[:queries], vectors[queries:], labels[queries:]]
    return [vectors, labels]


def check(ours: dict, theirs: list[float]) -> str:
    # The peer's float32 may order a few near-ties differently.
    return close([ours[name] for name in ("recall@1", "r_precision", "map@r")], theirs, 5e-4)


def run(bench: Bench) -> None:
    gpu = bench.use_gpu()
    peers.evaluate("torch", bench.device, *clusters(20, 2, 2, 1))  # its imports
    for name, (shape, searches) in list(SIZES.items())[: 1 if bench.quick else None]:
        data, work = clusters(*shape), f"{name}: {shape[0]:,} × {shape[2]}, {shape[1]:,} classes"
        if gpu:
            data[::2], searches = [torch.from_numpy(vectors).cuda() for vectors in data[::2]], ["torch"]
        sides = {
            f"PML, {search}": partial(peers.evaluate, search, bench.device, *data) for search in searches
        }
        bench.compare(work, partial(evaluate, *data), sides, check)
        if name in ("Small", "In-Shop") and not gpu:
            files = [bench.scratch / f"{part}.npz" for part in range(len(data) // 2)]
            for file, vectors, labels in zip(files, data[::2], data[1::2], strict=True):
                np.savez(file, embeddings=vectors, labels=labels)
            words = files[0], "--json", *(f"--gallery={file}" for file in files[1:])
            ours = command("-m", "metriclab", "evaluate", *words, read=json.loads)
            peer = {f"PML, {searches[0]}": script(peers.evaluate, searches[0], "cpu", *files)}
            bench.compare(f"`metriclab evaluate`, {name}", ours, peer, check)
