"""DeepFashion's In-Shop Clothes Retrieval (Liu, Luo, Qiu, Wang and Tang, 2016)."""

from pathlib import Path

import numpy as np

from metriclab.data.readers.locating import find_root, forward_slashes, read_index
from metriclab.data.samples import Benchmark, Samples, split_names
from metriclab.errors import InputError, unknown

INSHOP = Benchmark("In-Shop", (("train", 25882, 3997), ("query", 14218, 3985), ("gallery", 12612, 3985)))
LIST = "list_eval_partition.txt"
STATUSES = ("train", "query", "gallery")


def read_inshop(root: str | Path) -> Samples:
    """Read In-Shop Clothes Retrieval (`data=inshop`), with its official split.

    Args:
        root: The data set's folder, or a folder directly above or below it.

    Returns:
        The photos, labelled by item id. They are "train", or a "query" that searches the "gallery".

    Raises:
        InputError: The data set is not there, or one of its index files is missing or damaged.
    """
    root = find_root(root, INSHOP.name, LIST, f"Eval/{LIST}")
    # The official download keeps the list in Eval/ and the photos in Img/img/.
    if root.name == "Eval":
        root = root.parent
    index = root / LIST if (root / LIST).is_file() else root / "Eval" / LIST
    paths, items, statuses = read_index(index, str, str, str, header="image_name")
    splits = split_names(statuses)
    if len(wrong := statuses[~np.isin(splits, STATUSES)]):
        raise InputError(f"{index}: {unknown('evaluation_status', wrong[0], STATUSES)}")
    prefix = next((folder for folder in ("Img/", "img/") if (root / folder / "img").is_dir()), "")
    return Samples(
        np.strings.add(prefix, forward_slashes(paths)), items, root, splits=splits, benchmark=INSHOP
    )
