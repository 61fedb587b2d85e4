"""Infers the type of a column: a row id, a number with a unit, a date, or categories in several spellings."""

import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

import numpy as np

from metriclab.messages import keyword, some

# These are never a class. The others may be one, and mean "missing" only among numbers.
NO_VALUE = {"na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "?", "\\n"}
_NO_NUMBER = NO_VALUE | {"", "-", "--", "–", "—", ".", "none", "nil", "missing", "unknown"}

_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?|kr\.?"
_QUANTITY = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+−]?)\s*(?P<currency>{_CURRENCY})?\s*"
    r"(?P<number>[-+−]?[.,]?\d(?:[\d\s.,'’]*\d)?\.?(?:[eE][-+]?\d+)?)\s*"
    r"(?P<unit>(?!(?:st|nd|rd|th)$)[^\d\s.,()+:_-][^\d()]{0,15}[23]?)?(?(open)\)|(?P<minus>-)?)"
)
_ID_NAME = re.compile(
    r"(?i:unnamed: \d+(\.\d+)?|\.\.\.1|#|index|idx|level_0|row[\W_]?(n[or]|num|number|names?|id)?"
    r"|(.*[\W_])?(id|uid|uuid)|id[\W_].*)|.*[a-z](Id|ID)"
)
_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4})($|[ T])")
# Text such as "12 Main St" starts with a number too, but is followed by many different words.
_MOST_UNITS = 8
_TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}
# In fewer rows, a measurement may rise or fill a range by chance.
_FEWEST_COUNTED = 20


def is_missing(cell: str) -> bool:
    return cell.casefold() in _NO_NUMBER


def quantity(cell: str) -> tuple[str, str] | None:
    """A cell's number, still as text, and its currency or unit. None if it is no quantity."""
    if not (parts := _QUANTITY.fullmatch(cell)):
        return None
    sign = "-" if parts["open"] or parts["minus"] else parts["sign"]
    unit = (parts["currency"] or "") + (parts["unit"] or "")
    return sign + parts["number"], re.sub(r"(?<=[a-z]{2})s$", "", unit.rstrip("."))  # 1 year, 2 years


def is_numeric(cells: np.ndarray) -> bool:
    """Whether most of the filled cells, or of their different values, are quantities.

    A stray word is then refused, and does not turn the numbers into categories.
    """
    counts = Counter(cells.tolist())
    filled = [cell for cell in counts if not is_missing(cell)]
    filled = filled[:: len(filled) // 1000 + 1]
    numbers = {cell: parts[1] for cell in filled if (parts := quantity(cell))}
    if len(set(numbers.values())) > _MOST_UNITS:
        numbers = {cell: unit for cell, unit in numbers.items() if not unit}
    rows, rows_of_numbers = (sum(counts[cell] for cell in each) for each in (filled, numbers))
    return 2 * len(numbers) > len(filled) or 2 * rows_of_numbers > rows


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def is_nearly_unique(values: np.ndarray) -> bool:
    return len(np.unique(values)) > 0.9 * len(values)


def counts_rows(values: np.ndarray) -> bool:
    """Whether whole numbers go in even steps, or never repeat and run one way or lie too close for chance."""
    if len(values) < _FEWEST_COUNTED or not is_nearly_unique(values):
        return False
    steps = np.diff(values)
    if np.mean(steps == np.median(steps)) > 0.9:
        return True
    one_way, crowded = len(np.unique(np.sign(steps))) == 1, np.ptp(values) < len(values) ** 2 / 20
    return len(np.unique(values)) == len(values) and bool(one_way or crowded)


def are_dates(cells: np.ndarray) -> bool:
    return all(_DATE.match(cell) or is_missing(cell) for cell in set(cells.tolist()))


def usual_spellings(cells: np.ndarray) -> dict[str, str]:
    """From `Cat` to `cat` and from `1.0` to `1`, where a column has both: the commoner one wins."""
    usual: dict[str, str] = {}
    spellings = {}
    for cell, _ in Counter(cells.tolist()).most_common():
        # Case tells short codes apart, such as the letters a and A or the genotypes Aa and AA.
        is_word = len(cell) > 2 and cell in (cell.lower(), cell.upper(), cell.title(), cell.capitalize())
        key = re.sub(r"^(-?\d+)\.0+$", r"\1", cell.casefold() if is_word else cell)
        if usual.setdefault(key, cell) != cell:
            spellings[cell] = usual[key]
    return spellings


def respelled(cells: np.ndarray, spellings: dict[str, str]) -> np.ndarray:
    return np.array([spellings.get(cell, cell) for cell in cells.tolist()]) if spellings else cells


def spelled_as(cells: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`cells`, with each new value replaced by the one known value that means the same, if there is one."""
    meanings: dict[object, list[str]] = {}
    for value in known.tolist():
        meanings.setdefault(_meaning(value), []).append(value)
    alike = {cell: meanings.get(_meaning(cell), []) for cell in np.setdiff1d(cells, known).tolist()}
    return respelled(cells, {cell: values[0] for cell, values in alike.items() if len(values) == 1})


def _meaning(cell: object) -> object:
    text = keyword(str(cell))
    if re.fullmatch(r"[-+]?\d+([.,]\d+)?(e[-+]?\d\d?)?", text):
        return Decimal(text.replace(",", "."))
    return _TRUTHS.get(text, text)


def quoted(values: Iterable[object]) -> str:
    """The first few different values, for a message."""
    return some([repr(value) for value in dict.fromkeys(values)])
