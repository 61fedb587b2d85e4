"""Images to embed or to index, which need no labels."""

from pathlib import Path

import numpy as np

from metriclab.data.readers.csv import read_csv
from metriclab.data.readers.folder import SUFFIXES, scan_folder
from metriclab.data.samples import Samples
from metriclab.errors import InputError


def read_images(path: str | Path) -> Samples:
    """Every image in a folder or a CSV, or a single image. Those without a label have the label ""."""
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"There is no folder or CSV at {path}.")
    if path.is_dir():
        return scan_folder(path)
    if path.suffix.lower() in SUFFIXES:
        return Samples(np.array([path.name]), np.array([""]), path.parent.resolve())
    return read_csv(path, require_labels=False)
