"""Time limits: as they are typed, as they are said, and as they run out."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from metriclab.errors import InputError

T = TypeVar("T")
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?) ?(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) ?"


def now() -> float:
    """In seconds. It is the wall's time, since all the processes of a run must agree on it."""
    return time.time()


def seconds_of(limit: str | float) -> float:
    """`90s`, `10m`, `1h30m` or a number of seconds."""
    text = str(limit).strip().lower()
    text += "s" * text[-1:].isdigit() * (not re.search("[a-z]", text))
    seconds = sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_PART, text))
    if not (re.fullmatch(f"({_PART})+", text) and seconds):
        raise InputError(f"time_limit must be a length of time such as 90s, 10m or 1h30m, not {limit!r}.")
    return seconds


def in_words(seconds: float) -> str:
    """Rounded up, in a form that `seconds_of` reads."""
    step = 1 if seconds < 120 else 10 if seconds < 600 else 60
    minutes, rest = divmod(step * math.ceil(round(seconds) / step), 60)
    parts = {"h": minutes // 60, "m": minutes % 60, "s": rest}
    return "".join(f"{count}{unit}" for unit, count in parts.items() if count) or "1s"


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """What `work` returns, and the seconds that it took."""
    began = now()
    return work(), now() - began


@dataclass
class Clock:
    """The time of one command, which began at `began` and may take `limit` seconds."""

    began: float
    limit: float | None

    @property
    def spent(self) -> float:
        return now() - self.began

    @contextmanager
    def paused(self) -> Iterator[None]:
        spent = self.spent
        try:
            yield
        finally:
            self.began = now() - spent
