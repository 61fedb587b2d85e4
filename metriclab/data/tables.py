"""The one reader of CSV files, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import itemgetter
from pathlib import Path
from statistics import median_high

import numpy as np

from metriclab.errors import InputError, unknown

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # lines
MAX_CELL = 1000  # characters; NumPy pads every cell of a column to the longest

_POINT_DECIMAL = re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?")
_SWAP_MARKS = str.maketrans(",.", ".,")


class UnknownColumn(InputError):
    """A table has no column of the name asked for."""


@dataclass(frozen=True, eq=False)
class Table:
    """A CSV's cells as typed, less surrounding spaces. Column names match whatever their case."""

    path: Path
    header: tuple[str, ...]
    cells: np.ndarray  # rows × columns, str objects
    lines: np.ndarray  # the line of the file on which each row starts, from 1
    separator: str

    def __len__(self) -> int:
        return len(self.cells)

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

    def text(self, column: str | int, allow_blank: bool = True) -> np.ndarray:
        """A column as a Unicode array."""
        cells = self.cells[:, self.index(column)]
        lengths = np.fromiter(map(len, cells), int, len(cells))
        if lengths.max() > MAX_CELL:
            raise self.error(
                lengths > MAX_CELL, column, f"is over {MAX_CELL} characters. Is a quote unclosed?"
            )
        if not allow_blank and not lengths.all():
            raise self.error(lengths == 0, column, "is blank. Fill it in, or delete the row.")
        return cells.astype(f"U{max(lengths.max(), 1)}")

    def numbers(self, column: str | int) -> np.ndarray:
        """A column as float64, with NaN for blanks. It may use decimal commas and thousands marks.

        Where that leaves two readings, as for 1,234, the table's other numbers decide, or it is an error.
        """
        cells = self.cells[:, self.index(column)]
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
        text = "\n".join(self.cells.flat)
        pattern = r"^[+-]?(0{0}\d+|\d[\d{1} ]*{0}(\d\d?|\d{{4,}}))$"
        marks = ((".", ","), (",", "."))
        return "".join(
            m for m, other in marks if re.search(pattern.format(f"[{m}]", other), text, re.MULTILINE)
        )

    def error(self, wrong: np.ndarray, column: str | int, problem: str) -> InputError:
        """The error for the rows marked in the mask `wrong`, which names the first one's line and value."""
        first, *others = np.flatnonzero(wrong)
        position = self.index(column)
        cell = self.cells[first, position]
        what = f"{self.header[position]} {cell[:60]!r}" if cell else self.header[position]
        shown = ", ".join(str(self.lines[row]) for row in others[:5])
        more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
        also = f" The same on line {shown}{more}." if others else ""
        return InputError(f"{self.path}, line {self.lines[first]}: {what} {problem}{also}")


def keyword(text: str) -> str:
    """A column name or keyword, without the differences that typing makes: case, width and spacing."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", text).casefold()).strip(" .")


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with any kind of line ending as a newline."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. In Excel, save it as "CSV UTF-8".') from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_table(path: str | Path, columns: Sequence[str] = ()) -> Table:
    """Read a CSV that must have `columns`. All of its columns are returned.

    The header is the row that names `columns`, which also settles the separator. Titles above it and
    blank rows are passed over, and short rows are filled with blanks.
    """
    path = Path(path).expanduser()
    stream = io.StringIO(read_text(path))
    start, separator, header = _find_header(list(islice(stream, HEADER_WITHIN)), columns)
    if not header:
        raise InputError(f"{path} is empty. It needs a header and at least one row.")
    stream.seek(0)
    reader = csv.reader(islice(stream, start, None), delimiter=separator, skipinitialspace=True, strict=True)
    width = len(header)
    cells: list[str] = []
    lines = []
    line = start + 1
    try:
        for row in reader:
            if "".join(row).strip():
                if len(row) != width:
                    if "".join(row[width:]).strip():
                        raise InputError(
                            f"{path}, line {line}: {len(row)} cells under a header of {width}. "
                            f"Put quotes around any value that holds {separator!r}."
                        )
                    row = (row + [""] * width)[:width]
                cells += row
                lines.append(line)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check the quotes on that line.") from None
    grid = np.fromiter(map(str.strip, cells), object, len(cells)).reshape(-1, width)
    grid = grid[:, [i for i in range(width) if any(grid[:, i])]]
    table = Table(path, tuple(grid[0]), grid[1:], np.array(lines[1:]), separator)
    for name in columns:
        table.index(name)
    if not len(table):
        raise InputError(f"{path} has a header and no rows.")
    return table


def names_in(path: Path, hoped_for: Sequence[str]) -> set[str]:
    """Those of the columns `hoped_for` that a CSV has."""
    header = _find_header(list(islice(io.StringIO(read_text(path)), HEADER_WITHIN)), hoped_for)[2]
    return {name for name in hoped_for if keyword(name) in map(keyword, header)}


def _find_header(lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line (from 0), its separator and its cells."""
    wanted = set(map(keyword, columns))
    candidates = []
    for separator in SEPARATORS:
        rows = _first_rows(lines, separator)
        # A blank first name counts as filled, since pandas writes its index so.
        filled = {start: 1 + sum(map(bool, map(str.strip, row[1:]))) for start, row in rows.items()}
        usual = median_high(filled.values()) if rows else 0
        in_data = False
        for start, row in rows.items():
            # Below a full row, a row of numbers is data, even if one of its cells has a wanted name.
            if not (in_data and any(np.isfinite(_number(cell.strip())) for cell in row)):
                full = filled[start] >= usual
                named = len(wanted.intersection(map(keyword, row)))
                rank = named, full and usual > 1, full, -start, len(row)
                candidates.append((rank, (start, separator, row)))
                in_data |= full
    return max(candidates, key=itemgetter(0))[1] if candidates else (0, ",", [])


def _first_rows(lines: list[str], separator: str) -> dict[int, list[str]]:
    """The rows that are not blank, by the line on which they start."""
    reader = csv.reader((line[:100_000] for line in lines), delimiter=separator, skipinitialspace=True)
    rows, start = {}, 0
    with suppress(csv.Error):  # an unclosed quote, which is reported with its line when the rows are read
        for row in reader:
            if "".join(row).strip():
                rows[start] = row
            start = reader.line_num
    return rows


def _readings(cell: str) -> tuple[float, float]:
    """A cell's value if the decimal mark is a point, and if it is a comma."""
    bare = re.sub(r"[\s'’]", "", unicodedata.normalize("NFKC", cell)).replace("−", "-")
    return _number(bare), _number(bare.translate(_SWAP_MARKS))


def _number(cell: str) -> float:
    """The value of a number with a decimal point and perhaps thousands commas, or NaN."""
    try:
        return float(cell.replace(",", "")) if _POINT_DECIMAL.fullmatch(cell) else np.nan
    except ValueError:
        return np.nan
