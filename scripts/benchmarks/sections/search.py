"""One query in an open index, and `metriclab search` from a cold start."""

import json
import time
from collections.abc import Callable, Sequence
from functools import partial

import faiss
import numpy as np
from faiss.contrib.ivf_tools import add_preassigned

from metriclab.serving import Embeddings, Index, load, update_index
from metriclab.serving.cells import Cells

from .. import peers
from ..harness import Bench, Timed, close, command, script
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


def faiss_index(cells: Cells) -> faiss.Index:
    """FAISS's own index with our cells and probes, so that both sides have the same recall."""
    (count, dim), flat = cells.centres.shape, faiss.IndexFlatIP(cells.centres.shape[1])
    flat.add(cells.vectors if count == 1 else cells.centres)
    if count == 1:
        return flat
    index = faiss.IndexIVFFlat(flat, dim, count, faiss.METRIC_INNER_PRODUCT)
    add_preassigned(index, cells.vectors, np.arange(count).repeat(np.diff(cells.starts)))
    index.nprobe, index.parallel_mode = cells.probes, 1  # all cores work on a single query
    return index


def each(search: Callable, queries: Sequence) -> Timed:
    clock, found = [time.perf_counter()], []
    for query in queries:
        found.append(search(query))
        clock.append(time.perf_counter())
    return Timed(np.array(found), np.diff(clock).tolist())


def run(bench: Bench) -> None:
    folder, (saved, their_model) = photos(bench, 1), saved_model(bench, RESNET, 224)
    model, counts = load(saved, "cpu"), [2_000] if bench.quick else [1_000, 1_000_000]
    vectors, labels = catalogue(counts[-1] + 200)
    queries, path, their_path = vectors[-200:], bench.scratch / "ours.index", bench.scratch / "theirs.index"
    for count in counts:
        gallery = Embeddings(vectors[:count], labels[:count], np.arange(count), model.fingerprint)
        update_index(model, gallery, path, rebuild=True, exact_up_to=1_000)
        index = Index(path, "cpu")
        index.model, theirs = model, faiss_index(index._cells)
        tenth = np.partition(queries @ vectors[:count].T, -10)[:, [-10]]

        def ours(query: Embeddings, index: Index = index) -> list[float]:
            return [match.similarity for match in index.search(query, 10)[0].matches]

        def check(own: np.ndarray, other: np.ndarray, tenth: np.ndarray = tenth) -> str:
            return f"{close(own, other, 1e-3)}; recall {np.mean(own >= tenth - 1e-6):.1%}"

        asked = [Embeddings(query[None], [""], [""], model.fingerprint) for query in queries]
        peer = partial(each, lambda query, theirs=theirs: theirs.search(query[None], 10)[0][0], queries)
        bench.compare(f"A query in {count:,} vectors", partial(each, ours, asked), {"FAISS": peer}, check)

        faiss.write_index(theirs, str(their_path))
        words = "-m", "metriclab", "search", path, folder, "-k", 10, "--json"
        own = command(*words, read=lambda text: [one["similarity"] for one in json.loads(text)[0]["matches"]])
        sides = {"PML and FAISS": script(peers.search, their_model, folder, their_path)}
        if count == counts[-1]:
            sides["`import torch, timm`"] = command("-c", "import torch, timm")
        work = f"`metriclab search`, {count:,} vectors"
        bench.compare(work, own, sides, lambda own, other: other and close(own, other, 1e-3), 2, 15)
