"""From the columns of a CSV to a matrix of numbers and its targets."""

import re
from pathlib import Path
from statistics import mode

import numpy as np
from sklearn.preprocessing import OneHotEncoder

from metriclab.data.tables import Table, read_table
from metriclab.errors import InputError
from metriclab.experiments.tabular import column_types
from metriclab.experiments.tabular.rows import LARGEST, NOT_FINITE, Columns, Rows, is_row_id

MAX_CATEGORIES = 100
_NOT_PLAIN = re.compile(r"[^\d.,eE\n+-]|[eE-]$", re.MULTILINE)


class CsvReader:
    """Learns from one table which columns are features and how text is encoded, and reads others alike."""

    def __init__(self, path: Path, columns: Columns, regression: bool) -> None:
        self.targets, self.regression = columns.targets, regression
        table = read_table(path, [*columns.targets, *columns.features, *columns.ignore, *columns.text])
        self.notes: list[str] = []
        self.units: dict[str, str] = {}
        self.spellings: dict[str, dict[str, str]] = {}
        self.encoders: dict[str, OneHotEncoder | None] = {}
        chosen = {table.index(name) for name in columns.features} or set(range(len(table.header)))
        chosen -= {table.index(name) for name in (*columns.targets, *columns.ignore)}
        as_text = {table.index(name) for name in columns.text}
        kept = {table.index(name) for name in (*columns.keep, *columns.features)}
        # By name, so that the order of the file's columns cannot change a seeded result.
        for position in sorted(chosen, key=table.header.__getitem__):
            self._add_column(table, position, position in as_text, position in kept)
        if not self.encoders:
            raise InputError(f"{path} has no column to learn from besides the target. {' '.join(self.notes)}")
        self.labels_as_typed = table.index(self.targets[0]) in as_text
        if not (regression or self.labels_as_typed):
            self._merge_spellings(table, self.targets[0])
        self.rows = self._labelled_rows(table)

    def _add_column(self, table: Table, position: int, as_text: bool, kept: bool) -> None:
        name = table.header[position]
        if not name:
            self.notes.append(f"Column {position + 1} has no name, like a row index, and is left out.")
            return
        cells = table.text(name)
        left_out = ""
        if not as_text and all(map(column_types.is_missing, np.unique(cells))):
            left_out = "no values"
        elif not (as_text or kept) and column_types.are_dates(cells):
            left_out = "dates, which can give the target away"
        elif not as_text and column_types.is_numeric(cells):
            if kept or not is_row_id(table.path, name, self._feature_numbers(table, name), self.notes):
                self.encoders[name] = None
        elif not kept and (cells == cells[0]).all():
            left_out = "the same text in every row"
        elif not kept and column_types.is_nearly_unique(cells):
            left_out = "a different text in every row, or nearly"
        else:
            if not as_text:
                self._merge_spellings(table, name)
            self.encoders[name] = OneHotEncoder(
                max_categories=MAX_CATEGORIES, handle_unknown="infrequent_if_exist", sparse_output=False
            ).fit(self._text(table, name)[:, None])
        if left_out:
            self.notes.append(f"Column '{name}' has {left_out}, and is left out.")

    def _merge_spellings(self, table: Table, name: str) -> None:
        self.spellings[name] = spellings = column_types.usual_spellings(table.text(name))
        if spellings:
            found = f"{column_types.quoted(spellings)} is read as {column_types.quoted(spellings.values())}"
            self.notes.append(f"In '{name}', {found}. --text '{name}' keeps them apart.")

    def read(self, path: Path) -> Rows:
        return self._labelled_rows(read_table(path, [*self.encoders, *self.targets]))

    def read_features(self, path: Path) -> np.ndarray:
        return self._features(read_table(path, list(self.encoders)))

    def _labelled_rows(self, table: Table) -> Rows:
        features = self._features(table)
        above, last = features[:-1], features[-1]
        outlying = np.abs(last) > np.abs(above).max(axis=0, initial=0)
        sums = outlying & np.isclose(last, above.sum(axis=0), rtol=1e-4, atol=0)
        if 2 * sums.sum() > sum(encoder is None for encoder in self.encoders.values()):
            raise InputError(f"{table.path}, line {table.lines[-1]}: this row holds the totals. Delete it.")
        return Rows(features, self._targets(table), table.lines)

    def _features(self, table: Table) -> np.ndarray:
        columns = [
            self._indicators(table, name, encoder) if encoder else self._feature_numbers(table, name)
            for name, encoder in self.encoders.items()
        ]
        return np.column_stack(columns)

    def _targets(self, table: Table) -> np.ndarray:
        if self.regression:
            return np.column_stack([self._numbers(table, name) for name in self.targets])
        name = self.targets[0]
        labels = self._text(table, name)
        missing = np.isin(np.char.lower(labels), list(column_types.NO_VALUE))
        if missing.any() and not self.labels_as_typed:
            advice = f"Delete the row, or pass --text '{name}' if it is a class."
            raise table.error(missing, name, f"is a missing label. {advice}")
        return labels

    def _text(self, table: Table, name: str) -> np.ndarray:
        return column_types.respelled(table.text(name, allow_blank=False), self.spellings.get(name, {}))

    def _indicators(self, table: Table, name: str, encoder: OneHotEncoder) -> np.ndarray:
        known = encoder.categories_[0]
        cells = column_types.spelled_as(self._text(table, name), known)
        if len(new := cells[~np.isin(cells, known)].tolist()):
            found = (
                f"In {len(new):,} of the {len(cells):,} rows of {table.path}, '{name}' has a value that the "
                f"first table lacks: {column_types.quoted(new)}."
            )
            if len(new) > max(len(cells) / 4, 3) and len(known) <= MAX_CATEGORIES:
                raise InputError(
                    f"{found} Spell them like {column_types.quoted(known.tolist())}, or --ignore it."
                )
            self.notes.append(f"{found} Their other columns decide.")
        return encoder.transform(cells[:, None])

    def _feature_numbers(self, table: Table, name: str) -> np.ndarray:
        try:
            return self._numbers(table, name)
        except InputError as error:
            raise InputError(
                f"{error} --ignore '{name}' drops the column, and --text '{name}' reads it as categories."
            ) from None

    def _numbers(self, table: Table, name: str) -> np.ndarray:
        cells = table.text(name, allow_blank=False)
        values = self._without_units(table, name, cells).numbers(name)
        if (wrong := ~(np.abs(values) < LARGEST)).any():
            raise table.error(wrong, name, NOT_FINITE)
        return values

    def _without_units(self, table: Table, name: str, cells: np.ndarray) -> Table:
        """The table with this column's unit taken off. All its cells, in every table, must have the same."""
        if not _NOT_PLAIN.search("\n".join(cells.tolist())) and not self.units.setdefault(name, ""):
            return table
        parts = [column_types.quantity(cell) or (cell, None) for cell in cells.tolist()]
        # Zero is the same in any unit, and what is no quantity is refused when it is read.
        units = [unit if number.strip("0.,") else None for number, unit in parts]
        usual = self.units.setdefault(name, mode([unit for unit in units if unit is not None] or [""]))
        if (other := np.array([unit not in (usual, None) for unit in units])).any():
            rest = f"are in '{usual}'" if usual else "have none"
            raise table.error(other, name, f"differs in unit from the others, which {rest}. Use one.")
        return table.with_cells(name, [number for number, _ in parts])
