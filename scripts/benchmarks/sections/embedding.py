"""A folder of JPEG files to embeddings, beside PML's `InferenceModel`."""

from functools import partial

import numpy as np

from metriclab import load

from .. import peers
from ..harness import Bench, close, command, script
from ..inputs import DINO, RESNET, photos, saved_model

CASES = [  # pixels, and how many photos
    (RESNET, 224, 64),
    ("resnet50.a1_in1k", 224, 64),
    ("mobilenetv3_large_100.ra_in1k", 224, 64),
    (DINO, 224, 16),
    (RESNET, 96, 384),
]


def run(bench: Bench) -> None:
    same = partial(close, tolerance=1e-3)
    for name, size, count in [(DINO, 28, 8), (RESNET, 32, 8)] if bench.quick else CASES:
        folder, (saved, model) = photos(bench, count), saved_model(bench, name, size)
        sides = {title: partial(peers.embedder(*model, tuned), folder) for title, tuned in peers.WAYS.items()}
        ours = partial(load(saved, "cpu").embed, folder)
        bench.compare(f"{name}, {count} photos at {size} px", ours, sides, same, limit=5)

    output = bench.scratch / "ours.npz"
    for count in [8] if bench.quick else [8, 1024]:
        folder = photos(bench, count)
        words = "-m", "metriclab", "embed", saved, folder, "-o", output, "--device", "cpu"
        ours = command(*words, read=lambda _: np.load(output)["embeddings"])
        peer = {"PML, tuned": script(peers.embed, model, folder, bench.scratch / "peer.npy", read=np.load)}
        bench.compare(f"`metriclab embed`, the last, {count:,} photos", ours, peer, same, turns=2, limit=7)
