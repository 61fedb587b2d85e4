"""Market-1501 (Zheng, Shen, Tian, Wang, Wang and Tian, 2015)."""

import re
from pathlib import Path

import numpy as np

from metriclab.data.readers.locating import find_root, is_clutter
from metriclab.data.samples import Benchmark, Samples
from metriclab.errors import InputError
from metriclab.paths import IMAGE_SUFFIXES

MARKET = Benchmark(
    "Market-1501", (("train", 12936, 751), ("query", 3368, 750), ("gallery", 15913, 751)), ks=(1, 5, 10)
)
FOLDERS = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
MARKERS = (FOLDERS["train"], FOLDERS["gallery"])
_NAME = re.compile(r"(-1|\d+)_c(\d+)")


def read_market1501(root: str | Path) -> Samples:
    """Read Market-1501 (`data=market1501`), for person re-identification.

    A file's name gives its person and its camera. Person -1 is junk and is left out. Person 0000 is a
    distractor, which stays in the gallery.

    Args:
        root: The data set's folder, or a folder directly above or below it.

    Returns:
        The photos with their cameras. They are "train", or a "query" that searches the "gallery".

    Raises:
        InputError: The data set or one of its folders is not there, or a file's name has another form.
    """
    root = find_root(root, MARKET.name, *MARKERS)
    rows = []
    for split, folder in FOLDERS.items():
        files = (path.name for path in root.glob(f"{folder}/*") if path.suffix.lower() in IMAGE_SUFFIXES)
        if not (names := sorted(name for name in files if not is_clutter(name))):
            raise InputError(f"{root} has no photos in {folder}/. Restore it from the data set's archive.")
        for name in names:
            if not (match := _NAME.match(name)):
                raise InputError(
                    f"{root / folder / name} does not begin with a person and a camera, as "
                    "0002_c1s1_000451_03.jpg does. Rename it, or move it away."
                )
            rows.append((f"{folder}/{name}", match[1], match[2], split))
    paths, people, cameras, splits = map(np.array, zip(*rows, strict=True))
    junk = (people == "-1") | ((people == "0000") & (splits != "gallery"))
    notes = (f"Left out {junk.sum():,} junk images, as the standard protocol does.",) if junk.any() else ()
    samples = Samples(paths, people, root, splits=splits, cameras=cameras, benchmark=MARKET, notes=notes)
    return samples.take(~junk)
