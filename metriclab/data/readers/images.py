"""Images to embed or to index, which need no labels."""

from pathlib import Path
from typing import Any

import numpy as np

from metriclab.data.readers.csv import read_csv
from metriclab.data.readers.folder import SUFFIXES, scan_folder
from metriclab.data.samples import Samples
from metriclab.data.tables import names_in
from metriclab.errors import InputError

COLUMN_SETTINGS = ("path_column", "label_column", "split_column", "group_column", "box_columns")
Columns = dict[str, str | list[str] | None]  # values for those arguments of `read_csv`


def read_images(path: str | Path, columns: Columns | None = None) -> Samples:
    """Every image in a folder or a CSV, or a single image. Those without a label have the label "".

    A CSV is read by `columns` where it has them, and otherwise by the usual names.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"There is no folder or CSV at {path}.")
    if path.is_dir():
        return scan_folder(path)
    if path.suffix.lower() in SUFFIXES:
        return Samples(np.array([path.name]), np.array([""]), path.parent.resolve())
    return read_csv(path, require_labels=False, **_present(columns, path) if columns else {})


def _present(columns: Columns, path: Path) -> dict[str, Any]:
    names = {key: [value] if isinstance(value, str) else value or [] for key, value in columns.items()}
    found = names_in(path, [name for each in names.values() for name in each])
    return {key: value for key, value in columns.items() if found.issuperset(names[key])}
