"""A folder of JPEG files to embeddings, beside PML's `InferenceModel`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pytorch_metric_learning.utils.inference import InferenceModel
from torchvision.datasets import ImageFolder

from metriclab import evaluate, load
from metriclab.models.precision import compute_dtype
from metriclab.serving import Embeddings, Index, update_index

from .. import peers
from ..harness import Bench, close, command, script
from ..inputs import DINO, RESNET, photos, saved_model

CASES = [  # pixels, and how many photos
    (RESNET, 224, 64),
    ("resnet50.a1_in1k", 224, 64),
    ("mobilenetv3_large_100.ra_in1k", 224, 64),
    (DINO, 224, 32),
    (RESNET, 96, 384),
]


def in_16_bits(name: str, size: int, weights: str) -> Callable[[Path], np.ndarray]:
    """The tuned peer, in bf16 where the CPU has instructions for it."""
    (trunk, transform), dtype = peers.network(name, size, weights), compute_dtype("auto", torch.device("cpu"))
    model = InferenceModel(trunk.to(memory_format=torch.channels_last), data_device="cpu")

    @torch.autocast("cpu", dtype, enabled=dtype != torch.float32)
    def embed(folder: Path) -> np.ndarray:
        return model.get_embeddings_from_tensor_or_dataset(ImageFolder(folder, transform), 8).float().numpy()

    return embed


def mean_cosine(ours: np.ndarray, theirs: np.ndarray) -> str:
    return f"cosine {np.vecdot(ours, theirs).mean():.3f}"


def costs(bench: Bench, saved: Path, folder: Path) -> str:
    """The MAP@R of real photos, whole and in each cheaper form."""
    model, path = load(saved, "cpu"), bench.scratch / "index"
    found = model.embed_collection(folder)
    forms = {"float32": found.vectors, "`--precision int8`": load(saved, "cpu", "int8").embed(folder)}
    for dim, codes in [(None, "int8"), (64, "int8"), (None, "binary")]:
        others = Embeddings(found.vectors[::2], found.labels[::2], found.paths[::2], found.model)
        update_index(model, others, path, rebuild=True, dim=dim, codes=codes)
        codec = Index(path)._file.codec
        forms[str(codec)] = codec.decode(codec.encode(found.vectors))
    scores = (
        f"{name} {100 * evaluate(vectors, found.labels)['map@r']:.1f}" for name, vectors in forms.items()
    )
    return f"DINOv2-small's MAP@R on {len(found.labels)} birds: {', '.join(scores)}."


def run(bench: Bench) -> None:
    same = partial(close, tolerance=1e-3)
    for name, size, count in [(DINO, 28, 8), (RESNET, 32, 8)] if bench.quick else CASES:
        folder, (saved, model) = photos(bench, count), saved_model(bench, name, size)
        peer, whole, small = peers.embedder(*model), load(saved, "cpu"), load(saved, "cpu", "int8")
        work, sides = f"{name}, {count} photos at {size} px", {"PML, tuned": partial(peer, folder)}
        for each in (whole, small):  # the graphs are made once for a run
            each.embed(folder)
        bench.compare(work, partial(whole.embed, folder), sides, same, limit=4)
        if size == 224 or bench.quick:
            sides = {"PML, tuned, in bf16 if native": partial(in_16_bits(*model), folder)}
            bench.compare(f"{work}, int8", partial(small.embed, folder), sides, mean_cosine, limit=4)
        if name == DINO:
            bench.notes.append(costs(bench, saved, photos(bench, 136 if bench.quick else 800)))

    output = bench.scratch / "ours.npz"
    for count in [8] if bench.quick else [8, 1024]:
        folder = photos(bench, count)
        words = "-m", "metriclab", "embed", saved, folder, "-o", output, "--device", "cpu"
        ours = command(*words, read=lambda _: np.load(output)["embeddings"])
        peer = {"PML, tuned": script(peers.embed, model, folder, bench.scratch / "peer.npy", read=np.load)}
        bench.compare(f"`metriclab embed`, the last, {count:,} photos", ours, peer, same, turns=2, limit=7)
