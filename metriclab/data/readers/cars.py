"""Stanford Cars (Krause, Stark, Deng and Fei-Fei, 2013), in the three layouts that circulate."""

import csv
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metriclab.data.readers.locating import find_root, look_up
from metriclab.data.samples import Benchmark, Samples
from metriclab.data.table_files import read_text
from metriclab.errors import InputError

CARS = Benchmark("Cars196", (("train", 8054, 98), ("test", 8131, 98)))
PHOTO_FOLDERS = ("car_ims", "car_data", "cars_train")  # one for each layout
TEST_LABELS = "cars_test_annos_withlabels.mat"
CORNERS = ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2")


class _Photo(NamedTuple):
    path: str
    class_id: int  # from 1
    box: list[float]  # inclusive corners, from 1


def read_cars(root: str | Path, crop: bool = False) -> Samples:
    """Read Cars196 (`data=cars`), with the class-disjoint split that metric learning uses.

    Args:
        root: The data set's folder, or a folder directly above or below it.
        crop: Crop each photo to its car's box. The default is False.

    Returns:
        The photos. Classes 1–98 are "train" and 99–196 "test", whichever folder a photo lies in.

    Raises:
        InputError: The data set is not there, or one of its index files is missing or damaged.
    """
    root = find_root(root, CARS.name, *PHOTO_FOLDERS)
    if (
        root.name in PHOTO_FOLDERS
        and (root / root.name).exists()
        and not any([*root.glob("*.csv"), *root.glob("*.mat")])
    ):
        root = root.parent  # from inside a folder that is nested twice
    layouts = zip(PHOTO_FOLDERS, (_single_folder, _class_folders, _devkit), strict=True)
    names, photos = next(read for folder, read in layouts if (root / folder).exists())(root)
    classes = np.array([photo.class_id for photo in photos])
    return Samples(
        np.array([photo.path for photo in photos]),
        np.array(names)[look_up(classes, np.arange(len(names)) + 1, root)],
        root,
        boxes=np.array([photo.box for photo in photos], float) - (1, 1, 0, 0) if crop else None,
        splits=np.where(classes <= 98, "train", "test"),
        benchmark=CARS,
    )


def _devkit(root: Path) -> tuple[list[str], list[_Photo]]:
    photos = _annotations(_find(root, "cars_train_annos.mat"), "fname", _inner(root, "cars_train"))
    advice = " The devkit's own cars_test_annos.mat has no labels, and the standard split needs them."
    photos += _annotations(_find(root, TEST_LABELS, advice), "fname", _inner(root, "cars_test"))
    return _load(_find(root, "cars_meta.mat"), "class_names").tolist(), photos


def _single_folder(root: Path) -> tuple[list[str], list[_Photo]]:
    index = _find(root, "cars_annos.mat")
    names = _load(index, "class_names").tolist()
    return names, _annotations(index, "relative_im_path", _inner(root, "car_ims"))


def _class_folders(root: Path) -> tuple[list[str], list[_Photo]]:
    names = [line.strip() for line in read_text(_find(root, "names.csv")).split("\n") if line.strip()]
    folders = {number: name.replace("/", "-") for number, name in enumerate(names, 1)}
    top = _inner(root, "car_data")
    photos = []
    for part in ("train", "test"):
        index = _find(root, f"anno_{part}.csv")
        for number, row in enumerate(csv.reader(read_text(index).split("\n")), 1):
            if not "".join(row).strip():
                continue
            try:
                file, x1, y1, x2, y2, class_id = row
                path = f"{top}/{part}/{folders[int(class_id)]}/{file.strip()}"
                photos.append(_Photo(path, int(class_id), [float(v) for v in (x1, y1, x2, y2)]))
            except (ValueError, KeyError):
                raise InputError(
                    f"{index}, line {number}: expected file,x1,y1,x2,y2,class with a class from names.csv. "
                    "Restore the file from the data set's archive."
                ) from None
    return names, photos


def _inner(root: Path, name: str) -> str:
    """The folder `name`, which unpacking often nests twice."""
    return f"{name}/{name}" if (root / name / name).is_dir() else name


def _find(root: Path, name: str, advice: str = "") -> Path:
    # Browsers number a repeated download, and one well-known copy was published that way.
    for pattern in (name, f"*/{name}", f"*/devkit/{name}", name.replace(".", " (?).")):
        if found := sorted(root.glob(pattern)):
            return found[0]
    raise InputError(f"{root} lacks Cars196's {name}.{advice} Put that file there.")


def _annotations(path: Path, file_field: str, folder: str) -> list[_Photo]:
    records = _load(path, "annotations")
    if missing := {file_field, "class", *CORNERS} - set(records.dtype.names or ()):
        raise InputError(f"{path} has no '{min(missing)}' field. Use the copy that has labels and boxes.")
    columns = (records[field].tolist() for field in (file_field, "class", *CORNERS))
    return [
        _Photo(f"{folder}/{file.rpartition('/')[2]}", int(class_id), box)
        for file, class_id, *box in zip(*columns, strict=True)
    ]


def _load(path: Path, key: str) -> Any:
    from scipy.io import loadmat

    try:
        return np.atleast_1d(loadmat(path, squeeze_me=True, variable_names=[key])[key])
    except Exception:  # on a damaged file, SciPy raises errors of many types
        raise InputError(
            f"Cannot read '{key}' from {path}. Restore it from the data set's archive."
        ) from None
