"""One query in an open index, adding photos to it, and the size of a compact one."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import faiss
import numpy as np
from faiss.contrib.ivf_tools import add_preassigned

from metriclab.serving import Embeddings, Index, Model, load, update_index
from metriclab.serving.neighbours import FlatIndex, IVFIndex

from ..harness import Bench, Timed, close
from ..inputs import RESNET, photos, saved_model


def catalogue(count: int, dim: int = 512) -> tuple[np.ndarray, np.ndarray]:
    """Vectors like a shop's: 20 kinds of goods, and about 10 photos of each product.

    Cosines are about 0.7 within a product, 0.4 within a kind and 0.2 otherwise. As in real embeddings, the
    variance along the i-th axis falls as 1/i.
    """
    random, spectrum = np.random.default_rng(0), 1 / np.arange(8, dim + 8, dtype=np.float32)

    def draw(rows: int, variance: float) -> np.ndarray:
        return random.standard_normal((rows, dim), np.float32) * np.sqrt(variance * spectrum / spectrum.sum())

    products = draw(count // 10, 0.3) + (draw(1, 0.2) + draw(20, 0.2))[random.integers(20, size=count // 10)]
    labels = random.integers(len(products), size=count)
    vectors = products[labels]
    for block in np.array_split(vectors, 256):
        block += draw(len(block), 0.3)
    faiss.normalize_L2(vectors)
    return vectors, labels


def gallery(model: Model, vectors: np.ndarray, labels: np.ndarray) -> Embeddings:
    paths = [f"product-{label:06}/IMG_{row:07}.jpg" for row, label in enumerate(labels.tolist())]
    return Embeddings(vectors, [path.partition("/")[0] for path in paths], paths, model.fingerprint)


def faiss_index(cells: FlatIndex | IVFIndex) -> faiss.Index:
    """A bare FAISS index with our cells and probes, so that both sides have the same recall."""
    flat = faiss.IndexFlatIP(dim := cells.codec.dim)
    flat.add(cells.centroids if isinstance(cells, IVFIndex) else cells.vectors)
    if isinstance(cells, FlatIndex):
        return flat
    index = faiss.IndexIVFFlat(flat, dim, flat.ntotal, faiss.METRIC_INNER_PRODUCT)
    add_preassigned(index, cells.vectors, np.arange(flat.ntotal).repeat(np.diff(cells.starts)))
    index.nprobe, index.parallel_mode = cells.probes, 1  # all cores work on a single query
    return index


def each(search: Callable, queries: Sequence) -> Timed:
    clock, found = [time.perf_counter()], []
    for query in queries:
        found.append(search(query))
        clock.append(time.perf_counter())
    return Timed(np.array(found), np.diff(clock).tolist())


def run(bench: Bench) -> None:
    model = load(saved_model(bench, RESNET, 32 if bench.quick else 224)[0], "cpu")
    counts, path = [2_000] if bench.quick else [1_000, 1_000_000], bench.scratch / "ours.index"
    vectors, labels = catalogue(counts[-1] + 200)
    queries = vectors[-200:]
    for count in counts:
        indexed = gallery(model, vectors[:count], labels[:count])
        update_index(model, indexed, path, rebuild=True, exact_up_to=1_000)
        index = Index(path, "cpu")
        theirs = faiss_index(index._file.gallery)
        tenth = np.partition(queries @ vectors[:count].T, -10)[:, [-10]]

        def ours(query: np.ndarray, index: Index = index) -> list[float]:
            return [match.similarity for match in index.search(query, 10)[0].matches]

        def check(own: np.ndarray, other: np.ndarray, tenth: np.ndarray = tenth) -> str:
            return f"{close(own, other, 1e-3)}; recall {np.mean(own >= tenth - 1e-6):.1%}"

        peer = partial(each, lambda query, theirs=theirs: theirs.search(query[None], 10)[0][0], queries)
        bench.compare(
            f"A query in {count:,} vectors", partial(each, ours, queries), {"FAISS": peer}, check, 5
        )

    add = partial(index.add, sorted(photos(bench, 10).glob("*/*")), "new")
    bench.compare(f"Adding 10 photos to {count:,}", add, {}, None)
    del index, theirs, ours, peer, add
    sizes = [path.stat().st_size]
    update_index(model, indexed, path, rebuild=True, dim=64, codes="int8")
    sizes.append(path.stat().st_size)
    whole, small = (
        (size - len(model.stored.weights()) - len(model.served.graph.weights)) / 1e6 for size in sizes
    )
    bench.notes.append(
        f"Beside the model, that index takes {whole:,.0f} MB; with `--dim 64 --codes int8` {small:,.0f} MB."
    )
