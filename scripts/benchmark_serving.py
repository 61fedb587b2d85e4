"""The figures in docs/benchmarks/serving.md. Real photos come from the folder in METRICLAB_DATA.

python scripts/benchmark_serving.py embed [BACKBONE...]    against pytorch-metric-learning's InferenceModel
python scripts/benchmark_serving.py build FOLDER           indexes of 1,000 and 1,000,000 vectors
python scripts/benchmark_serving.py query FOLDER           time and recall of one query in the large one
python scripts/benchmark_serving.py start FOLDER           `metriclab search` against importing torch and timm
python scripts/benchmark_serving.py matches RUN...         false-match rates on test classes
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from metriclab.data.decoding import open_image
from metriclab.data.readers.images import read_images
from metriclab.data.readers.vectors import read_vectors
from metriclab.models.backbone import Backbone
from metriclab.models.embedder import Embedder, Head
from metriclab.serving import Embeddings, Index, Model, load, update_index

DATA = Path(os.environ.get("METRICLAB_DATA", "data"))
CUB = "CUB_200_2011/images"
CASES = {  # timm's name, pixels, photos, how many of them
    "resnet18-96": ("resnet18.tv_in1k", 96, "grocery", 768),
    "resnet18": ("resnet18.tv_in1k", 224, CUB, 144),
    "resnet50": ("resnet50.a1_in1k", 224, CUB, 64),
    "mobilenetv3": ("mobilenetv3_large_100.ra_in1k", 224, CUB, 192),
    "dinov2_small": ("vit_small_patch14_dinov2.lvd142m", 224, CUB, 32),
}


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def pretrained(name: str, size: int) -> Model:
    encoder = Backbone("timm", name).encoder("native", size, "crop")
    return Model(Embedder(encoder, Head(encoder.width, None)), device="cpu")


class Photos(torch.utils.data.Dataset):
    """The peer's input, with the same pixels as ours."""

    def __init__(self, paths: list[Path], model: Model) -> None:
        self.paths, self.preprocessing, self.encoder = paths, model.preprocessing, model.network.encoder

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        pixels = torch.from_numpy(self.preprocessing(open_image(self.paths[row]))).permute(2, 0, 1)
        return (pixels.contiguous() / 255 - self.encoder.mean[0]) / self.encoder.std[0], 0


def embed(names: list[str]) -> None:
    from pytorch_metric_learning.utils.inference import InferenceModel

    print("Photos a second, with metriclab's ratio to each setting of the peer")
    for case in names or CASES:
        name, size, folder, count = CASES[case]
        model, samples = pretrained(name, size), read_images(DATA / folder)
        paths = [samples.root / path for path in samples.paths[:: len(samples) // count][:count]]
        model.embed(paths[: min(count, 350 if size < 224 else 64)])  # loads the compiled loops
        ours, expected = timed(partial(model.embed, paths))
        line = f"{case:13} metriclab {count / ours:6.1f}"
        for setting, batch, layout in [
            ("default", 64, torch.contiguous_format),
            ("small batches", 8 if size == 224 else 32, torch.contiguous_format),
            ("and channels last", 8 if size == 224 else 32, torch.channels_last),
        ]:
            trunk = copy.deepcopy(model.network.encoder.network.body).to(memory_format=layout)
            peer = InferenceModel(trunk, data_device="cpu").get_embeddings_from_tensor_or_dataset
            peer(Photos(paths[:8], model), batch)
            theirs, found = timed(partial(peer, Photos(paths, model), batch))
            np.testing.assert_allclose(found, expected, atol=1e-5)
            line += f" | {setting} {count / theirs:6.1f} {theirs / ours:.2f}×"
        print(line, flush=True)


def catalogue(count: int, dim: int = 512) -> tuple[np.ndarray, np.ndarray]:
    """Vectors like a shop's: 20 kinds of goods, and about 10 photos of each product.

    Cosines are about 0.7 within a product, 0.4 within a kind and 0.2 otherwise. As in real embeddings, the
    variance along the i-th axis falls as 1/i.
    """
    random = np.random.default_rng(0)
    spectrum = 1 / np.arange(8, dim + 8)

    def draw(rows: int, variance: float) -> np.ndarray:
        spread = np.sqrt(variance * spectrum / spectrum.sum(), dtype=np.float32)
        return random.standard_normal((rows, dim), np.float32) * spread

    products = draw(count // 10, 0.3) + (draw(1, 0.2) + draw(20, 0.2))[random.integers(20, size=count // 10)]
    labels = random.integers(len(products), size=count)
    vectors = np.empty((count, dim), np.float32)
    for start in range(0, count, 4096):
        block = products[labels[start : start + 4096]]
        block += draw(len(block), 0.3)
        vectors[start : start + 4096] = block / np.sqrt(np.vecdot(block, block))[:, None]
    return vectors, labels


def build(folder: Path) -> None:
    model, held_back = pretrained("resnet18.tv_in1k", 224), 200
    vectors, labels = catalogue(1_000_000 + held_back)
    for name, count in [("small", 1000), ("large", 1_000_000)]:
        gallery = Embeddings(vectors[:count], labels[:count], np.arange(count), model.fingerprint)
        start = time.process_time()
        update_index(model, gallery, folder / f"{name}.index", rebuild=True)
        print(Index(folder / f"{name}.index"), f"Built in {time.process_time() - start:.0f} s of CPU time.")
    queries = vectors[-held_back:]
    np.savez(
        folder / "truth.npz", queries=queries, rows=torch.from_numpy(queries @ vectors[:count].T).topk(10)[1]
    )


def query(folder: Path) -> None:
    index, truth = Index(folder / "large.index", "cpu"), np.load(folder / "truth.npz")
    asked = [Embeddings(row[None], [""], [""], index.model.fingerprint) for row in truth["queries"]]
    for state in ("just opened", "in memory"):
        seconds, results = zip(*(timed(partial(index.search, one, 10)) for one in asked), strict=True)
        found = [[int(match.path) for match in result.matches] for (result,) in results]
        recall = np.mean([np.isin(rows, got) for rows, got in zip(truth["rows"], found, strict=True)])
        median, slow = 1000 * np.quantile(seconds, [0.5, 0.95])
        print(f"{state}: median {median:.1f} ms, 95th percentile {slow:.1f} ms, recall of 10 {recall:.1%}")
    print(index)


def start(folder: Path) -> None:
    samples = read_images(DATA / "grocery")
    commands = {"import torch, timm": ["-c", "import torch, timm"]}
    for name in ("small.index", "large.index"):
        commands[name] = ["-m", "metriclab", "search", folder / name, samples.root / samples.paths[0]]
    run = partial(subprocess.run, check=True, capture_output=True)
    rounds = [
        [timed(partial(run, [sys.executable, *words]))[0] for words in commands.values()] for _ in range(3)
    ]
    medians = np.median(rounds, axis=0)
    for name, seconds in zip(commands, medians, strict=True):
        print(f"{name:20} {seconds:.2f} s ({seconds - medians[0]:+.2f} s)")


def matches(runs: list[Path]) -> None:
    """Index half the photos of half the test classes, and search for all the other test photos."""
    for run in runs:
        model, test = load(run, "cpu"), read_vectors(run / "test.npz")

        def part(rows: np.ndarray, model: Model = model, test: Any = test) -> Embeddings:
            return Embeddings(test.vectors[rows], test.labels[rows], test.paths[rows], model.fingerprint)

        false, right = [], []
        for seed in range(10):
            random = np.random.default_rng(seed)
            inside = np.isin(test.labels, random.permutation(np.unique(test.labels))[::2])
            indexed = inside & (random.random(len(test)) < 0.5)
            with tempfile.TemporaryDirectory() as folder:
                update_index(model, part(indexed), Path(folder, "index"))
                index = Index(Path(folder, "index"), "cpu")
                index.model = model
                labels = [
                    np.array(
                        [result.label for result in index.search(part(~indexed), 1, false_match_rate=rate)]
                    )
                    for rate in (0.05, 0.01)
                ]
            known = inside[~indexed]
            false.append([np.not_equal(found[~known], None).mean() for found in labels])
            right.append([(found == test.labels[~indexed])[known].mean() for found in labels])
        for rate, wrong, good in zip((0.05, 0.01), np.transpose(false), np.transpose(right), strict=True):
            spread = f"{wrong.mean():.1%} ({wrong.min():.1%} to {wrong.max():.1%})"
            print(f"{run.name:16} stated {rate:.0%}: false matches {spread}, right labels {good.mean():.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=["embed", "build", "query", "start", "matches"])
    parser.add_argument("words", nargs="*")
    args = parser.parse_args()
    if args.job == "embed":
        embed(args.words)
    elif args.job == "matches":
        matches(list(map(Path, args.words)))
    else:
        {"build": build, "query": query, "start": start}[args.job](Path(*args.words))
