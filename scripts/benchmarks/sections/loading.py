"""Listing, reading and decoding data, beside torchvision and pandas."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torchvision import datasets, transforms

from metriclab.data.check import check_samples
from metriclab.data.readers.csv import read_csv
from metriclab.data.readers.folder import read_folder
from metriclab.data.transforms import Augmentation, Preprocessing
from metriclab.models.batches import Images

from ..harness import Bench, close
from ..inputs import photos


def their_batch(folder: Path) -> torch.Tensor:
    def drafted(path: str) -> Image.Image:  # lets the JPEG decoder skip the detail that the resize would drop
        with Image.open(path) as image:
            image.draft("RGB", (224, 224))
            return image.convert("RGB")

    steps = [transforms.Resize((224, 224), Image.Resampling.BICUBIC), transforms.PILToTensor()]
    images = datasets.ImageFolder(folder, transforms.Compose(steps), loader=drafted)
    return torch.stack([image for image, _ in images])


def run(bench: Bench) -> None:
    birds, rows = bench.need("CUB_200_2011/images"), 1_000 if bench.quick else 1_000_000
    peer = {"torchvision": lambda: len(datasets.ImageFolder(birds))}
    bench.compare("List CUB's folder", lambda: len(read_folder(birds)), peer, close)

    csv = bench.scratch / "photos.csv"
    csv.write_text("path,label\n" + "".join(f"{n // 5:06}/IMG_{n:07}.jpg,{n // 5}\n" for n in range(rows)))
    peer, equal = {"pandas": lambda: pd.read_csv(csv, dtype=str).label}, partial(close, tolerance=0)
    bench.compare(f"Read a CSV of {rows:,} rows", lambda: read_csv(csv).labels, peer, equal)

    small, large = photos(bench, 64), photos(bench, 2 if bench.quick else 8)
    grain = Image.effect_noise((4000, 3000), 30).convert("RGB")  # so that files are as heavy as a camera's
    for path in large.glob("*/*"):
        Image.blend(Image.open(path).convert("RGB").resize(grain.size), grain, 0.2).save(path, quality=92)
    for work, folder, samples in [
        ("birds", small, read_folder(small)),
        ("photos of 12 MP, from their files", large, read_folder(large)),
        ("photos of 12 MP, once checked", large, check_samples(read_folder(large), reduce_to=224).samples),
    ]:
        images = Images(samples.image, Preprocessing(224, resize="squash"), Augmentation(1, 1, flip=False))
        ours = partial(images.load, np.arange(len(samples)), [[0]] * len(samples))
        peer = {"torchvision": partial(their_batch, folder)}
        bench.compare(f"A batch of {len(samples)} {work}", ours, peer, partial(close, tolerance=0.05))
