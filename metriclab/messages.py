"""Counts and short lists as messages give them, and keywords as people type them."""

import re
import unicodedata
from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    """Such as "1 class" or "1,200 images"."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def some(items: Sequence[object], limit: int = 3, between: str = ", ") -> str:
    """The first `limit` of `items`, and a count of the rest."""
    return between.join(map(str, items[:limit])) + f" and {len(items) - limit:,} more" * (len(items) > limit)


def keyword(text: str) -> str:
    """A column name or keyword, without the differences that typing makes: case, width and spacing."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", text).casefold()).strip(" .")
