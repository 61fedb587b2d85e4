"""Time the data layer: a million CSV rows, the check, large photos and batches.

Usage: python scripts/benchmark_data.py PATH_TO_CUB
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from metriclab.data.batches import ClassBalancedBatches
from metriclab.data.check import check_samples
from metriclab.data.readers.csv import read_csv
from metriclab.data.readers.cub import read_cub
from metriclab.data.readers.folder import read_folder
from metriclab.data.readers.glyphs import read_glyphs
from metriclab.data.samples import Samples
from metriclab.data.splits import split_samples
from metriclab.data.transforms import Augmentation, Preprocessing

T = TypeVar("T")
SIZE = 224


def timed(name: str, work: Callable[[], T], items: int = 1) -> T:
    start = time.perf_counter()
    result = work()
    print(f"{name:<48}{(time.perf_counter() - start) / items * 1000:>10,.2f} ms")
    return result


def augment_all(samples: Samples) -> None:
    rng = np.random.default_rng(0)
    for row in range(len(samples)):
        Augmentation()(samples.image(row), Preprocessing(SIZE), rng)


def photos(source: Samples, folder: Path, size: tuple[int, int], count: int = 16) -> Samples:
    """Enlarged photos, with grain so that the files are as heavy as a camera's."""
    (folder / "class").mkdir(parents=True)
    grain = Image.effect_noise(size, 30).convert("RGB")
    for row in range(count):
        Image.blend(source.image(row).resize(size), grain, 0.2).save(folder / f"class/{row}.jpg", quality=92)
    return read_folder(folder)


def main(cub_root: str, scratch: Path) -> None:
    os.environ["METRICLAB_CACHE"] = str(scratch / "cache")
    rows = (f"photos/{row // 5:06}/IMG_{row:07}.jpg,{4006381000000 + row // 5}\n" for row in range(10**6))
    (scratch / "million.csv").write_text("path,label\n" + "".join(rows))
    million = timed("Read a CSV of a million rows", lambda: read_csv(scratch / "million.csv"))
    timed("Split it", lambda: split_samples(million))
    timed("Draw the glyphs", read_glyphs)

    cub = timed("Read CUB's lists", lambda: read_cub(cub_root))
    for state in ("first", "again"):
        timed(f"Check CUB, {state}", lambda: check_samples(cub, reduce_to=SIZE).warnings())

    large, small = photos(cub, scratch / "large", (4000, 3000)), photos(cub, scratch / "small", (500, 375))
    checked = timed(
        "Check a 12-megapixel photo, first", lambda: check_samples(large, reduce_to=SIZE), len(large)
    )
    for name, samples in (
        ("12 MP from its file", large),
        ("12 MP checked", checked.samples),
        ("500×375", small),
    ):
        timed(f"Decode and augment, {name}", lambda samples=samples: augment_all(samples), len(samples))

    batches = ClassBalancedBatches(np.random.default_rng(0).integers(11318, size=59551), 128, 4, seed=0)
    timed(
        "Choose a batch of 128 at SOP's size", lambda: [batches(10**9 + step) for step in range(1000)], 1000
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
