"""CUB-200-2011 (Wah, Branson, Welinder, Perona and Belongie, 2011)."""

from pathlib import Path

import numpy as np

from metriclab.data.download import download_archive
from metriclab.data.readers.locating import find_root, folders_with, forward_slashes, look_up, read_index
from metriclab.data.samples import Benchmark, Samples
from metriclab.errors import InputError

URL = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"
MD5 = "97eceeb196236b17998738112f37df78"
CUB = Benchmark("CUB-200-2011", (("train", 5864, 100), ("test", 5924, 100)))
LABELS = "image_class_labels.txt"


def read_cub(root: str | Path, download: bool = False, crop: bool = False) -> Samples:
    """Read CUB-200-2011 (`data=cub`), with the class-disjoint split that metric learning uses.

    Args:
        root: The data set's folder, or a folder directly above or below it.
        download: Fetch the data into `root` if it is not there. The default is False.
        crop: Crop each photo to its bird's box. The default is False.

    Returns:
        The photos. Classes 1–100 are "train" and 101–200 "test".

    Raises:
        InputError: The data set is not there, its download fails, or one of its index files is damaged.
    """
    root = Path(root).expanduser()
    if download and not (root.is_dir() and folders_with(root, LABELS)):
        download_archive(URL, MD5, root, "CUB_200_2011")
    try:
        root = find_root(root, CUB.name, LABELS)
    except InputError as error:
        raise InputError(f"{error} To fetch {CUB.name}, add data.download=true.") from None

    ids, paths = read_index(root / "images.txt", int, str)
    labelled_ids, classes = read_index(root / LABELS, int, int)
    classes = classes[look_up(ids, labelled_ids, root / LABELS)]
    class_ids, names = read_index(root / "classes.txt", int, str)
    boxes = None
    if crop:
        index = root / "bounding_boxes.txt"
        boxed_ids, x, y, width, height = read_index(index, int, float, float, float, float)
        boxes = np.stack([x, y, x + width, y + height], axis=1)[look_up(ids, boxed_ids, index)]
    return Samples(
        np.strings.add("images/", forward_slashes(paths)),
        names[look_up(classes, class_ids, root / "classes.txt")],
        root,
        boxes=boxes,
        splits=np.where(classes <= 100, "train", "test"),
        benchmark=CUB,
    )
