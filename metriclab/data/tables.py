"""Tables of text and numbers, as people and spreadsheets save them."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metriclab.data.table_files import joined, number, read_sheet
from metriclab.errors import InputError, unknown
from metriclab.messages import keyword, some
from metriclab.paths import PARQUET

MAX_CELL = 1000  # characters; NumPy pads every cell of a column to the longest

_SWAP_MARKS = str.maketrans(",.", ".,")


@dataclass(frozen=True, eq=False)
class Table:
    """A file's cells as typed, less surrounding spaces. Column names match whatever their case."""

    path: Path
    header: tuple[str, ...]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray  # the line of the file on which each row starts, from 1
    separator: str

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return keyword(name) in map(keyword, self.header)

    def index(self, column: str) -> int:
        found = [i for i, name in enumerate(self.header) if keyword(name) == keyword(column)]
        if not found:
            raise InputError(f"{self.path}: {unknown('column', column, filter(None, self.header))}")
        if len(found) > 1:
            raise InputError(f"{self.path} has {len(found)} columns named '{column}'. Rename all but one.")
        return found[0]

    def cells(self, column: str) -> pa.ChunkedArray:
        return self.columns[self.index(column)]

    def with_cells(self, column: str, texts: Sequence[str]) -> "Table":
        columns = list(self.columns)
        columns[self.index(column)] = pa.chunked_array([texts], pa.string())
        return replace(self, columns=columns)

    def text(self, column: str, allow_blank: bool = True, last: bool = False) -> np.ndarray:
        """A column as a Unicode array. For the `last` one needed, the table gives up its memory."""
        cells = self.cells(column)
        shortest, width = pc.min_max(pc.utf8_length(cells)).as_py().values()
        if (width := max(width, 1)) > MAX_CELL:
            wrong = pc.utf8_length(cells).to_numpy() > MAX_CELL
            raise self.error(wrong, column, f"is over {MAX_CELL} characters. Is a quote unclosed?")
        if not allow_blank and not shortest:
            wrong = pc.equal(cells, "").to_numpy()
            raise self.error(wrong, column, "is blank. Fill it in, or delete the row.")
        text, done, parts = np.empty(len(cells), f"<U{width}"), 0, cells.chunks
        del cells
        if last:
            self.columns.clear()
        while parts:
            # Padded and encoded so, text is laid out as NumPy holds it, and no cell becomes an object.
            padded = joined(pc.utf8_rpad(parts.pop(0), width, "\0")).encode("utf-32-le")
            text[done : (done := done + len(padded) // text.itemsize)] = np.frombuffer(padded, text.dtype)
            if last and len(parts) % 8 == 7:
                pa.default_memory_pool().release_unused()
        return text

    def codes(self, column: str) -> np.ndarray:
        """A number for each row, shared by the rows with the same text, or -1 for a blank."""
        cells = self.cells(column)
        return pc.index_in(cells, cells.filter(pc.not_equal(cells, "")).unique()).fill_null(-1).to_numpy()

    def numbers(self, column: str) -> np.ndarray:
        """A column as float64, with NaN for blanks. It may use decimal commas and thousands marks.

        Where that leaves two readings, as for 1,234, the table's other numbers decide, or it is an error.
        """
        cells = self.cells(column).to_numpy()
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
            raise self.error(bad_point, column, "has a decimal comma, and other rows a point. Use one.")
        if bad_point.any() or bad_comma.any():
            return comma if bad_point.any() else point
        if (differ := (point != comma) & (cells != "")).any() and len(self._decimal_marks) != 1:
            raise self.error(differ, column, "may hold a decimal or a thousands mark. Write 1234 or 1.2340.")
        return comma if self._decimal_marks == "," else point

    @cached_property
    def _decimal_marks(self) -> str:
        """The marks that are a decimal mark, beyond doubt, in some cell."""
        text = "\n".join(cell for column in self.columns for cell in column.unique().to_pylist())
        pattern = r"^[+-]?(0{0}\d+|\d[\d{1} ]*{0}(\d\d?|\d{{4,}}))$"
        marks = ((".", ","), (",", "."))
        return "".join(
            m for m, other in marks if re.search(pattern.format(f"[{m}]", other), text, re.MULTILINE)
        )

    def error(self, wrong: np.ndarray, column: str, problem: str) -> InputError:
        """The error for the rows marked in the mask `wrong`, which names the first one's line and value."""
        first, *others = np.flatnonzero(wrong)
        name, cell = self.header[self.index(column)], self.cells(column)[first].as_py()
        what = f"{name} {cell[:60]!r}" if cell else name
        unit = "row" if self.path.suffix.lower() in PARQUET else "line"
        also = f" The same on {unit} {some(self.lines[others].tolist(), 5)}." if others else ""
        return InputError(f"{self.path}, {unit} {self.lines[first]}: {what} {problem}{also}")


def read_table(path: str | Path, columns: Sequence[str] = (), required: bool = True) -> Table:
    """Read all the columns of a CSV, JSON Lines or Parquet file, which must have `columns` if `required`.

    A CSV's header is the row that names `columns`, which also settles the separator. Titles above it and
    blank rows are passed over, and short rows are filled with blanks.
    """
    path = Path(path).expanduser()
    header, cells, lines, separator = read_sheet(path, columns)
    if not header:
        raise InputError(f"{path} is empty. It needs a header and at least one row.")
    filled = [pc.not_equal(column, "") for column in cells]
    if not pc.any(rows := reduce(pc.or_, filled)).as_py():
        raise InputError(f"{path} has a header and no rows.")
    if not pc.all(rows).as_py():
        cells, lines = [column.filter(rows) for column in cells], lines[rows.to_numpy()]
    kept = [i for i, name in enumerate(header) if name.strip() or pc.any(filled[i]).as_py()]
    table = Table(path, tuple(header[i].strip() for i in kept), [cells[i] for i in kept], lines, separator)
    for name in columns if required else ():
        table.index(name)
    return table


def first_text(cells: pa.ChunkedArray) -> str:
    """The first cell that is not blank, or "" if all are."""
    return next((text for cell in cells if (text := cell.as_py())), "")


def _readings(cell: str) -> tuple[float, float]:
    """A cell's value if the decimal mark is a point, and if it is a comma."""
    bare = re.sub(r"[\s'’]", "", unicodedata.normalize("NFKC", cell)).replace("−", "-")
    return number(bare), number(bare.translate(_SWAP_MARKS))
