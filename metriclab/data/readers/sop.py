"""Stanford Online Products (Song, Xiang, Jegelka and Savarese, 2016)."""

from pathlib import Path

import numpy as np

from metriclab.data.readers.locating import find_root, forward_slashes, read_index
from metriclab.data.samples import Benchmark, Samples

SOP = Benchmark("Stanford Online Products", (("train", 59551, 11318), ("test", 60502, 11316)))


def read_sop(root: str | Path) -> Samples:
    """Read Stanford Online Products (`data=sop`), with its official split.

    Args:
        root: The data set's folder, or a folder directly above or below it.

    Returns:
        The photos, labelled by the product's class id. Its two lists are "train" and "test".

    Raises:
        InputError: The data set is not there, or one of its index files is missing or damaged.
    """
    root = find_root(root, SOP.name, "Ebay_train.txt")
    parts = ("train", "test")
    lists = [read_index(root / f"Ebay_{part}.txt", int, int, int, str, header="image_id") for part in parts]
    _, classes, _, paths = (np.concatenate(columns) for columns in zip(*lists, strict=True))
    splits = np.repeat(parts, [len(columns[0]) for columns in lists])
    return Samples(forward_slashes(paths), classes.astype(str), root, splits=splits, benchmark=SOP)
