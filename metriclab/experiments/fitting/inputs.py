"""From the columns of a CSV, or the arrays of an .npz file, to a matrix of numbers and its targets."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.preprocessing import OneHotEncoder

from metriclab.data.npz import read_npz
from metriclab.data.tables import Table, read_table
from metriclab.errors import InputError

MAX_CATEGORIES = 100
# The forests compute in float32.
LARGEST = 1e38
_NOT_FINITE = f"is not a finite number below {LARGEST}. Correct it, or delete the row."
_NUMBER_LIKE = re.compile(r"[-+−($€£¥\s.,]*\d[\d\s.,'’]*([eE][-+]?\d+)?[-%$€£¥)]?")


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns, by name. In an .npz file the names are those of arrays."""

    targets: Sequence[str]
    features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    text: Sequence[str] = ()


@dataclass(frozen=True)
class Rows:
    features: np.ndarray
    targets: np.ndarray


class CsvReader:
    """Learns from one table which columns are features and how text is encoded, and reads others alike."""

    def __init__(self, path: Path, columns: Columns, regression: bool) -> None:
        self.targets, self.regression = columns.targets, regression
        table = read_table(path, [*columns.targets, *columns.features, *columns.ignore, *columns.text])
        self.notes: list[str] = []
        self.encoders: dict[str, OneHotEncoder | None] = {}
        chosen = {table.index(name) for name in columns.features} or set(range(len(table.header)))
        chosen -= {table.index(name) for name in (*columns.targets, *columns.ignore)}
        as_text = {table.index(name) for name in columns.text}
        # By name, so that the order of the file's columns cannot change a seeded result.
        for position in sorted(chosen, key=table.header.__getitem__):
            self._add_column(table, position, position in as_text)
        if not self.encoders:
            raise InputError(f"{path} has no column to learn from besides the target. {' '.join(self.notes)}")
        self.rows = self._labelled_rows(table)

    def _add_column(self, table: Table, position: int, as_text: bool) -> None:
        name = table.header[position]
        if not name:
            self.notes.append(f"Column {position + 1} has no name, like a row index, and is left out.")
            return
        cells = table.text(name, allow_blank=False)
        # A column of mostly numbers is numeric, so that a stray "?" is refused and does not make it text.
        spread = cells[:: -(-len(cells) // 1000)]
        if not as_text and 2 * sum(bool(_NUMBER_LIKE.fullmatch(cell)) for cell in spread) > len(spread):
            self.encoders[name] = None
        elif len(set(cells)) == len(cells):
            self.notes.append(f"Column '{name}' has a different text in every row, and is left out.")
        else:
            self.encoders[name] = OneHotEncoder(
                max_categories=MAX_CATEGORIES, handle_unknown="infrequent_if_exist", sparse_output=False
            ).fit(cells[:, None])

    def read(self, path: Path) -> Rows:
        return self._labelled_rows(read_table(path, [*self.encoders, *self.targets]))

    def read_features(self, path: Path) -> np.ndarray:
        return self._features(read_table(path, list(self.encoders)))

    def _labelled_rows(self, table: Table) -> Rows:
        rows = Rows(self._features(table), self._targets(table))
        above, last = rows.features[:-1], rows.features[-1]
        outlying = np.abs(last) > np.abs(above).max(axis=0, initial=0)
        sums = outlying & np.isclose(last, above.sum(axis=0), rtol=1e-4, atol=0)
        if 2 * sums.sum() > sum(encoder is None for encoder in self.encoders.values()):
            raise InputError(f"{table.path}, line {table.lines[-1]}: this row holds the totals. Delete it.")
        return rows

    def _features(self, table: Table) -> np.ndarray:
        return np.column_stack(
            [
                encoder.transform(table.text(name, allow_blank=False)[:, None])
                if encoder
                else _numeric_feature(table, name)
                for name, encoder in self.encoders.items()
            ]
        )

    def _targets(self, table: Table) -> np.ndarray:
        if self.regression:
            return np.column_stack([_finite_numbers(table, name) for name in self.targets])
        return table.text(self.targets[0], allow_blank=False)


def _numeric_feature(table: Table, name: str) -> np.ndarray:
    table.text(name, allow_blank=False)
    try:
        return _finite_numbers(table, name)
    except InputError as error:
        raise InputError(f"{error} If the column holds categories, pass --text '{name}'.") from None


def _finite_numbers(table: Table, name: str) -> np.ndarray:
    table.text(name, allow_blank=False)
    values = table.numbers(name)
    if (wrong := ~(np.abs(values) < LARGEST)).any():
        raise table.error(wrong, name, _NOT_FINITE)
    return values


class NpzReader:
    """Features are the named arrays, or else the one matrix as long as the target, or else all columns."""

    def __init__(self, path: Path, columns: Columns, regression: bool) -> None:
        if columns.text:
            raise InputError(f"--text is for CSV columns, and {path} is an .npz file. Leave it out.")
        self.targets, self.regression = columns.targets, regression
        self.notes: list[str] = []
        self.width: int | None = None
        named = read_npz(path, [*columns.targets, *columns.ignore])
        self.features = [name for name in columns.features or self._find(path, named) if name not in named]
        if not self.features:
            raise InputError(
                f"{path} has no array of numbers to learn from with as many rows as '{self.targets[0]}'."
            )
        self.rows = self.read(path)
        self.width = self.rows.features.shape[1]

    def _find(self, path: Path, named: dict[str, np.ndarray]) -> list[str]:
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
        return matrices or fitting

    def read(self, path: Path) -> Rows:
        arrays = _aligned_arrays(path, [*self.features, *self.targets])
        features = self._features(path, arrays)
        if self.regression:
            return Rows(features, _matrix(path, arrays, self.targets))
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
        return Rows(features, labels)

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
            raise InputError(f"{path}: {name}{wrong[0].tolist()} {_NOT_FINITE}")
    return np.column_stack([arrays[name].reshape(len(arrays[name]), -1) for name in names]).astype(float)


def open_reader(path: Path, columns: Columns, regression: bool) -> CsvReader | NpzReader:
    return (NpzReader if is_npz(path) else CsvReader)(path, columns, regression)


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"
