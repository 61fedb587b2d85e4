"""What an index remembers about each photo."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from metriclab.data.decoding import Box
from metriclab.errors import InputError
from metriclab.serving.checksums import unverified


class Entry(NamedTuple):
    path: str  # relative to the index's root, or absolute
    label: str
    box: Box | None = None
    digest: str = ""  # of the file's bytes; "" for a vector that came without its photo
    stamp: str = ""  # while the file's stays the same, so does its digest

    @property
    def content(self) -> tuple[str, Box | None]:
        """What its vector depends on."""
        return self.digest, self.box


@dataclass(frozen=True, eq=False)
class Entries:
    """One JSON list for each entry, end to end, so that a search parses only those that it finds."""

    text: np.ndarray
    starts: np.ndarray
    verify_text: Callable[..., None] = unverified
    verify_starts: Callable[..., None] = unverified

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> Self:
        lines = [json.dumps(entry) for entry in entries]  # ASCII, so that lengths count bytes
        return cls(np.frombuffer("".join(lines).encode(), np.uint8), np.cumsum([0, *map(len, lines)]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> Entry:
        self.verify_starts(row, row + 2)
        start, stop = self.starts[row : row + 2].tolist()
        self.verify_text(start, stop)
        try:
            path, label, box, digest, stamp = json.loads(self.text[start:stop].tobytes().decode())
            return Entry(str(path), str(label), tuple(box) if box else None, str(digest), str(stamp))
        except (ValueError, TypeError):
            raise InputError(f"Entry {row} of the index is damaged. Build it again with --rebuild.") from None

    def __iter__(self) -> Iterator[Entry]:
        return map(self.__getitem__, range(len(self)))
