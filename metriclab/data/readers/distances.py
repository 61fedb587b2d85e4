"""Distances that were computed elsewhere, in an .npz file."""

from pathlib import Path

import numpy as np

from metriclab.data.npz import keys_of, read_npz
from metriclab.data.readers.vectors import as_text
from metriclab.errors import InputError

_COLUMNS = ("groups", "cameras", "group", "camera")


def read_distances(path: Path) -> dict[str, np.ndarray]:
    """The file's arrays as the arguments of `evaluate`, and its `paths` if it has any.

    The matrix is `distances` or, in a file without that, `embeddings`.
    """
    held = keys_of(path)
    name = "embeddings" if "embeddings" in held and "distances" not in held else "distances"
    optional = ("paths", "gallery_labels", *_COLUMNS, *(f"gallery_{column}" for column in _COLUMNS))
    arrays = read_npz(path, (name, "labels"), optional)
    data = {"embeddings": arrays.pop(name)}
    for key, values in arrays.items():
        labels = arrays.get("gallery_labels" if key.startswith("gallery_") else "labels")
        if labels is None:
            raise InputError(f"{path} has '{key}' and no 'gallery_labels'. Save both, or neither.")
        data[f"{key.removesuffix('s')}s"] = as_text(values, f"'{key}' in {path}", labels.size)
    return data
