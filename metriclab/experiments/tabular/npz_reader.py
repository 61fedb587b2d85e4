"""From the arrays of an .npz file to a matrix of numbers and its targets."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metriclab.data.npz import read_npz
from metriclab.errors import InputError
from metriclab.experiments.tabular.rows import LARGEST, NOT_FINITE, Columns, Rows, is_row_id


class NpzReader:
    """Features are the named arrays, or else the one matrix as long as the target, or else all columns."""

    def __init__(self, path: Path, columns: Columns, regression: bool) -> None:
        if columns.text:
            raise InputError(f"--text is for CSV columns, and {path} is an .npz file. Leave it out.")
        self.targets, self.regression = columns.targets, regression
        self.notes: list[str] = []
        self.width: int | None = None
        named = read_npz(path, [*columns.targets, *columns.ignore])
        chosen = columns.features or self._find(path, named, columns)
        self.features = [name for name in chosen if name not in named]
        if not self.features:
            raise InputError(
                f"{path} has no array of numbers to learn from with as many rows as '{self.targets[0]}'."
            )
        self.rows = self.read(path)
        self.width = self.rows.features.shape[1]

    def _find(self, path: Path, named: dict[str, np.ndarray], columns: Columns) -> list[str]:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        others = read_npz(path, [name for name in names if name not in named])
        length = named[self.targets[0]].shape[:1]
        fitting = [name for name, array in others.items() if array.shape[:1] == length and _is_numeric(array)]
        matrices = [name for name in fitting if others[name].ndim > 1]
        if len(matrices) > 1:
            raise InputError(
                f"{path} holds several matrices ({', '.join(matrices)}). Choose with --features."
            )
        return matrices or [
            name
            for name in fitting
            if name in columns.keep or not is_row_id(path, name, others[name].astype(float), self.notes)
        ]

    def read(self, path: Path) -> Rows:
        arrays = _aligned_arrays(path, [*self.features, *self.targets])
        features = self._features(path, arrays)
        if self.regression:
            return Rows(features, _matrix(path, arrays, self.targets), np.arange(len(features)))
        name = self.targets[0]
        if arrays[name].size != len(features):
            raise InputError(
                f"'{name}' in {path} has shape {arrays[name].shape}. Save one label for each row."
            )
        labels = arrays[name].ravel()
        if labels.dtype.kind == "f":
            _matrix(path, arrays, [name])
        if labels.dtype.kind not in "biu":
            labels = labels.astype(str)
            if (blank := np.flatnonzero(labels == "")).size:
                raise InputError(f"{path}: {name}[{blank[0]}] is blank. Fill it in, or delete the row.")
        return Rows(features, labels, np.arange(len(features)))

    def read_features(self, path: Path) -> np.ndarray:
        return self._features(path, _aligned_arrays(path, self.features))

    def _features(self, path: Path, arrays: dict[str, np.ndarray]) -> np.ndarray:
        features = _matrix(path, arrays, self.features)
        if self.width not in (None, features.shape[1]):
            raise InputError(
                f"{path} has {features.shape[1]} features, and the first table has {self.width}."
            )
        return features


def _is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf"


def _aligned_arrays(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    arrays = read_npz(path, names)
    lengths = {len(array) if array.ndim and array.size else 0 for array in arrays.values()}
    if len(lengths) > 1 or 0 in lengths:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(f"The arrays in {path} must be filled and of one length, but are {shapes}.")
    return arrays


def _matrix(path: Path, arrays: dict[str, np.ndarray], names: Sequence[str]) -> np.ndarray:
    for name in names:
        if not _is_numeric(arrays[name]):
            raise InputError(f"'{name}' in {path} holds {arrays[name].dtype}. Save it as numbers.")
        if (wrong := np.argwhere(~(np.abs(arrays[name]) < np.float64(LARGEST)))).size:
            raise InputError(f"{path}: {name}{wrong[0].tolist()} {NOT_FINITE}")
    return np.column_stack([arrays[name].reshape(len(arrays[name]), -1) for name in names]).astype(float)
