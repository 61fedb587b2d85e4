"""What an index remembers about each photo."""

import json
import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metriclab.data.decoding import Box
from metriclab.runs.archive import Archive, Damaged, as_array

# Where an entry came from: the index's source, or `Index.add`, as a file or under a mere name.
SOURCE, FILE, NAME = range(3)
_ENCODE = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_DECODE = json.JSONDecoder().raw_decode


class Entry(NamedTuple):
    """One photo of an index, apart from its vector."""

    path: str  # a file's is relative to the index's root, or absolute
    label: str
    box: Box | None = None
    digest: str = ""  # of the file's bytes; "" for a vector that came without its photo
    signature: str = ""  # the file's `stat_signature`; while that stays the same, so does the digest
    origin: int = SOURCE

    @property
    def content(self) -> tuple[str, Box | None]:
        """What its vector depends on."""
        return self.digest, self.box


def entry_of(path: Any, label: Any, box: Any, digest: Any, signature: Any, origin: Any = SOURCE) -> Entry:
    """From what was stored as JSON."""
    return Entry(str(path), str(label), tuple(box) if box else None, str(digest), str(signature), int(origin))


class Entries:
    """One JSON list for each entry, end to end, so that a search parses only those that it finds.

    Digests and signatures, which only an update needs, lie apart and compressed, except in format 1.
    """

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._text = archive.get("entries.text", verified=False).data
        self._starts = archive.get("entries.starts", "int64", verified=False)

    @staticmethod
    def arrays(entries: Sequence[Entry]) -> dict[str, np.ndarray]:
        lines = [_bytes(_ENCODE((e.path, e.label, e.box or 0, "", "", e.origin))) for e in entries]
        files = _ENCODE([[entry.digest for entry in entries], [entry.signature for entry in entries]])
        return {
            "entries.text": as_array(b"".join(lines)),
            "entries.starts": np.cumsum([0, *map(len, lines)], dtype=np.int64),
            "entries.keys": _keys(entry.path for entry in entries),
            "entries.files": as_array(zlib.compress(files.encode(), 1)),
        }

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> Entry:
        self._archive.verify("entries.starts", 8 * row, 8 * row + 16)
        start, stop = self._starts.item(row), self._starts.item(row + 1)
        self._archive.verify("entries.text", start, stop)
        try:
            return entry_of(*_DECODE(str(self._text[start:stop], "utf-8", "surrogatepass"))[0])
        except (ValueError, TypeError):
            raise Damaged(self._archive.path, f"entry {row} cannot be read") from None

    def read_all(self) -> list[Entry]:
        entries = map(self.__getitem__, range(len(self)))
        if "entries.files" not in self._archive:
            return list(entries)
        try:
            files = json.loads(zlib.decompress(self._archive.get("entries.files").data))
            return [
                Entry(e.path, e.label, e.box, str(d), str(s), e.origin)
                for e, d, s in zip(entries, *files, strict=True)
            ]
        except (zlib.error, ValueError, TypeError):
            raise Damaged(self._archive.path, "its entries cannot be read") from None

    def rows_of(self, paths: set[str]) -> list[int]:
        if "entries.keys" not in self._archive:
            return [row for row in range(len(self)) if self[row].path in paths]
        keys = self._archive.get("entries.keys", "uint32")[: len(self)]
        return [
            row for row in np.flatnonzero(np.isin(keys, _keys(paths))).tolist() if self[row].path in paths
        ]


def path_under(root: Path | None, file: str | os.PathLike) -> str:
    """What an index with this `root` calls a file."""
    path = Path(os.path.abspath(Path(file).expanduser()))  # noqa: PTH100 (links below the root stay links)
    for folder in path.parents if root else ():
        if folder == root or folder.resolve() == root:
            return path.relative_to(folder).as_posix()
    return str(path)


def _keys(paths: Iterable[str]) -> np.ndarray:
    return np.fromiter((zlib.crc32(_bytes(path)) for path in paths), np.uint32)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
