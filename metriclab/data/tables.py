"""Tables of text and numbers, as people and spreadsheets save them."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metriclab.data.table_files import PARQUET, joined, keyword, names_in, number, read_sheet, read_text
from metriclab.errors import InputError, unknown

__all__ = ["Table", "UnknownColumn", "keyword", "names_in", "open_table", "read_table", "read_text"]

MAX_CELL = 1000  # characters; NumPy pads every cell of a column to the longest

_SWAP_MARKS = str.maketrans(",.", ".,")


class UnknownColumn(InputError):
    """A table has no column of the name asked for."""


@dataclass
class Cells:
    """A grid of text, held column by column. `cells[:, position] = texts` replaces a column."""

    columns: list[pa.ChunkedArray]

    def copy(self) -> "Cells":
        return Cells(list(self.columns))

    def __setitem__(self, where: tuple[slice, int], texts: Sequence[str]) -> None:
        self.columns[where[1]] = pa.chunked_array([texts], pa.string())


@dataclass(frozen=True, eq=False)
class Table:
    """A file's cells as typed, less surrounding spaces. Column names match whatever their case."""

    path: Path
    header: tuple[str, ...]
    cells: Cells
    lines: np.ndarray  # the line of the file on which each row starts, from 1
    separator: str

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return keyword(name) in map(keyword, self.header)

    def index(self, column: str | int) -> int:
        """The position of a column, given by name or by position."""
        if isinstance(column, int):
            return column
        found = [i for i, name in enumerate(self.header) if keyword(name) == keyword(column)]
        if not found:
            raise UnknownColumn(f"{self.path}: {unknown('column', column, filter(None, self.header))}")
        if len(found) > 1:
            raise InputError(f"{self.path} has {len(found)} columns named '{column}'. Rename all but one.")
        return found[0]

    def text(self, column: str | int, allow_blank: bool = True, last: bool = False) -> np.ndarray:
        """A column as a Unicode array. For the `last` one needed, the table gives up its memory."""
        cells = self.cells.columns[self.index(column)]
        lengths = pc.utf8_length(cells)
        shortest, width = pc.min(lengths).as_py(), max(pc.max(lengths).as_py(), 1)
        del lengths
        if width > MAX_CELL:
            wrong = pc.utf8_length(cells).to_numpy() > MAX_CELL
            raise self.error(wrong, column, f"is over {MAX_CELL} characters. Is a quote unclosed?")
        if not allow_blank and not shortest:
            raise self.error(
                pc.equal(cells, "").to_numpy(), column, "is blank. Fill it in, or delete the row."
            )
        text, done, parts = np.empty(len(cells), f"<U{width}"), 0, cells.chunks
        del cells
        if last:
            self.cells.columns.clear()
        while parts:
            # Padded and encoded so, text is laid out as NumPy holds it, and no cell becomes an object.
            padded = joined(pc.utf8_rpad(parts.pop(0), width, "\0")).encode("utf-32-le")
            text[done : (done := done + len(padded) // text.itemsize)] = np.frombuffer(padded, text.dtype)
            if last and len(parts) % 8 == 7:
                pa.default_memory_pool().release_unused()
        return text

    def first(self, column: str | int) -> str:
        """The first cell that is not blank, or "" if all are."""
        return next((text for cell in self.cells.columns[self.index(column)] if (text := cell.as_py())), "")

    def codes(self, column: str | int) -> np.ndarray:
        """A number for each row, shared by the rows with the same text, or -1 for a blank."""
        cells = self.cells.columns[self.index(column)]
        return pc.index_in(cells, cells.filter(pc.not_equal(cells, "")).unique()).fill_null(-1).to_numpy()

    def numbers(self, column: str | int) -> np.ndarray:
        """A column as float64, with NaN for blanks. It may use decimal commas and thousands marks.

        Where that leaves two readings, as for 1,234, the table's other numbers decide, or it is an error.
        """
        cells = self.cells.columns[self.index(column)].to_numpy()
        with suppress(ValueError):
            values = np.where(cells == "", "nan", cells).astype(float)
            # Between semicolons or tabs, as spreadsheets with decimal commas save them, 1.200 may be 1200.
            if self.separator == "," or not any("." in cell for cell in cells):
                return values
            if self._decimal_marks == "." or not (self._decimal_marks or self.separator == ";"):
                return values
        readings = {cell: _readings(cell) for cell in set(cells)}
        point, comma = np.array([readings[cell] for cell in cells]).T
        bad_point, bad_comma = (np.isnan(values) & (cells != "") for values in (point, comma))
        if (neither := bad_point & bad_comma).any():
            raise self.error(neither, column, "is not a number. Correct it, or delete the row.")
        if bad_point.any() and bad_comma.any():
            raise self.error(
                bad_point, column, "has a decimal comma, and other rows a point. Use one of them."
            )
        if bad_point.any() or bad_comma.any():
            return comma if bad_point.any() else point
        if (differ := (point != comma) & (cells != "")).any() and len(self._decimal_marks) != 1:
            raise self.error(differ, column, "may hold a decimal or a thousands mark. Write 1234 or 1.2340.")
        return comma if self._decimal_marks == "," else point

    @cached_property
    def _decimal_marks(self) -> str:
        """The marks that are a decimal mark, beyond doubt, in some cell."""
        text = "\n".join(cell for column in self.cells.columns for cell in column.unique().to_pylist())
        pattern = r"^[+-]?(0{0}\d+|\d[\d{1} ]*{0}(\d\d?|\d{{4,}}))$"
        marks = ((".", ","), (",", "."))
        return "".join(
            m for m, other in marks if re.search(pattern.format(f"[{m}]", other), text, re.MULTILINE)
        )

    def error(self, wrong: np.ndarray, column: str | int, problem: str) -> InputError:
        """The error for the rows marked in the mask `wrong`, which names the first one's line and value."""
        first, *others = np.flatnonzero(wrong)
        position = self.index(column)
        cell = self.cells.columns[position][first].as_py()
        what = f"{self.header[position]} {cell[:60]!r}" if cell else self.header[position]
        shown = ", ".join(str(self.lines[row]) for row in others[:5])
        more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
        unit = "row" if self.path.suffix.lower() in PARQUET else "line"
        also = f" The same on {unit} {shown}{more}." if others else ""
        return InputError(f"{self.path}, {unit} {self.lines[first]}: {what} {problem}{also}")


def read_table(path: str | Path, columns: Sequence[str] = ()) -> Table:
    """Read a CSV, JSON Lines or Parquet file that must have `columns`. All of its columns are returned.

    A CSV's header is the row that names `columns`, which also settles the separator. Titles above it and
    blank rows are passed over, and short rows are filled with blanks.
    """
    table = open_table(path, columns)
    for name in columns:
        table.index(name)
    return table


def open_table(path: str | Path, hoped_for: Sequence[str]) -> Table:
    """As `read_table`, but the columns need not be there."""
    path = Path(path).expanduser()
    header, cells, lines, separator = read_sheet(path, hoped_for)
    if not header:
        raise InputError(f"{path} is empty. It needs a header and at least one row.")
    filled = [pc.not_equal(column, "") for column in cells]
    if not pc.any(rows := reduce(pc.or_, filled)).as_py():
        raise InputError(f"{path} has a header and no rows.")
    if not pc.all(rows).as_py():
        cells, lines = [column.filter(rows) for column in cells], lines[rows.to_numpy()]
    kept = [i for i, name in enumerate(header) if name.strip() or pc.any(filled[i]).as_py()]
    return Table(
        path, tuple(header[i].strip() for i in kept), Cells([cells[i] for i in kept]), lines, separator
    )


def _readings(cell: str) -> tuple[float, float]:
    """A cell's value if the decimal mark is a point, and if it is a comma."""
    bare = re.sub(r"[\s'’]", "", unicodedata.normalize("NFKC", cell)).replace("−", "-")
    return number(bare), number(bare.translate(_SWAP_MARKS))
