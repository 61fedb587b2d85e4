"""From a CSV, JSON Lines or Parquet file to its cells, as text."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from operator import itemgetter
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from metriclab.errors import InputError
from metriclab.messages import keyword
from metriclab.paths import JSON_LINES, PARQUET

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # lines

_POINT_DECIMAL = re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?")


class Sheet(NamedTuple):
    """A file's header and cells as text, before blank rows and columns are dropped."""

    header: Sequence[str]
    columns: list[pa.ChunkedArray]  # of text, without surrounding spaces
    lines: np.ndarray  # on which each row starts, from 1
    separator: str = ","


def read_sheet(path: Path, wanted: Sequence[str]) -> Sheet:
    """A file's cells. A CSV's header is the row that names the columns `wanted`."""
    with _reading(path):
        if path.suffix.lower() in JSON_LINES:
            return _json_lines(path)
        if path.suffix.lower() in PARQUET:
            return _parquet(path, wanted)
        start, separator, header = _find_header(path, wanted)
        cells = _regular_csv(path, start, separator, len(header)) if header else None
        return Sheet(header, *(cells or _irregular_csv(path, start, separator, len(header))), separator)


def names_in(path: Path, hoped_for: Sequence[str]) -> set[str]:
    """Those of the columns `hoped_for` that a file has."""
    with _reading(path):
        is_csv = path.suffix.lower() not in (*JSON_LINES, *PARQUET)
        header = _find_header(path, hoped_for)[2] if is_csv else read_sheet(path, ()).header
    return {name for name in hoped_for if keyword(name) in map(keyword, header)}


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with any kind of line ending as a newline."""
    with _reading(path):
        return path.read_text(encoding="utf-8-sig")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. In Excel, save it as "CSV UTF-8".') from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or str(error).rstrip('.')}."
        ) from None


def _regular_csv(path: Path, start: int, separator: str, width: int) -> tuple[list, np.ndarray] | None:
    """The rows below the header, if each is one line of `width` cells and none has a quote inside it."""
    names, parts = list(map(str, range(width))), []
    try:
        for batch in pyarrow.csv.open_csv(
            pa.OSFile(os.fsencode(path)),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=2**18, skip_rows=start + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ):
            if any(mark in text for text in map(joined, batch.columns) for mark in '"\r\n'):
                return None
            parts.append([pc.utf8_trim_whitespace(column) for column in batch.columns])
    except pa.ArrowInvalid:
        return None
    columns = [pa.chunked_array([part[i] for part in parts], pa.string()) for i in range(width)]
    return columns, np.arange(start + 2, start + 2 + len(columns[0]), dtype=np.int32)


def _irregular_csv(path: Path, start: int, separator: str, width: int) -> tuple[list, np.ndarray]:
    """The rows below the header by the slower parser, which takes short rows and knows its line."""
    rows, lines, line = [], [], start + 1
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(
            islice(file, start, None), delimiter=separator, skipinitialspace=True, strict=True
        )
        try:
            for row in reader:
                if "".join(row[width:]).strip():
                    raise InputError(
                        f"{path}, line {line}: {len(row)} cells under a header of {width}. "
                        f"Put quotes around any value that holds {separator!r}."
                    )
                rows.append(tuple(row + [""] * (width - len(row))))
                lines.append(line)
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {line}: {error}. Check the quotes on that line.") from None
    return [_as_text([row[i] for row in rows[1:]]) for i in range(width)], np.array(lines[1:])


def _json_lines(path: Path) -> Sheet:
    records = {}
    for place, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:  # numbers stay as typed, since labels such as barcodes have too many digits for a float
                records[place] = {
                    **json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: "")
                }
            except (ValueError, TypeError):
                raise InputError(
                    f'{path}, line {place}: expected one JSON object a line, as in {{"path": "a.jpg"}}.'
                ) from None
    header = list(dict.fromkeys(name for record in records.values() for name in record))
    values = ([record.get(name) for record in records.values()] for name in header)
    columns = [_as_text([None if value is None else str(value) for value in each]) for each in values]
    return Sheet(header, columns, np.array(list(records)))


def _parquet(path: Path, wanted: Sequence[str]) -> Sheet:
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as stream, ParquetFile(stream) as file:
        types = {field.name: field.type for field in file.schema_arrow}
        packed = [name for name, kind in types.items() if pa.types.is_nested(kind) or "binary" in str(kind)]
        if packed and not set(map(keyword, wanted)) <= set(map(keyword, types.keys() - packed)):
            raise InputError(
                f"{path}: '{packed[0]}' holds lists or files, which are not read. Give a table with "
                f"{' and '.join(wanted)} as text or numbers, and any photos as files."
            )
        table = file.read([name for name in types if name not in packed])
    header = [re.sub(r"^__index_level_\d+__$", "", name) for name in table.column_names]  # pandas' index
    known = (
        pc.if_else(pc.is_null(column, nan_is_null=True), None, column.cast("string"))
        for column in table.columns
    )
    return Sheet(header, list(map(_as_text, known)), np.arange(1, len(table) + 1))


def _as_text(values: list | pa.ChunkedArray) -> pa.ChunkedArray:
    column = pa.chunked_array([values], pa.string()) if isinstance(values, list) else values
    return pc.utf8_trim_whitespace(column.fill_null(""))


def joined(cells: pa.Array) -> str:
    """All the cells as one text."""
    return pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), "")[0].as_py()


def _find_header(path: Path, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line (from 0), its separator and its cells."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, HEADER_WITHIN))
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
            if not (in_data and any(np.isfinite(number(cell.strip())) for cell in row)):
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


def number(cell: str) -> float:
    """The value of a number with a decimal point and perhaps thousands commas, or NaN."""
    try:
        return float(cell.replace(",", "")) if _POINT_DECIMAL.fullmatch(cell) else np.nan
    except ValueError:
        return np.nan
