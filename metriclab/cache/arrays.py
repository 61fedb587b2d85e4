"""Arrays on disk by key, which any number of processes can read and add to at once.

A file is written in one step and never changed. It holds two arrays in NumPy's format: the rows, and then
each row's key and checksum.
"""

import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from metriclab.cache.files import unless_unwritable
from metriclab.cache.folders import cache_dir
from metriclab.cache.leases import hold, make_room
from metriclab.storage import atomic_write

_MAPPED_BYTES = 2**24  # a smaller file is read into memory, since each mapped one stays open


class ArrayStore:
    """The arrays under `kind` ("features" or "tokens") and `name` (24 hexadecimal digits). Keys are ASCII."""

    def __init__(self, kind: str, name: str) -> None:
        self.folder = cache_dir(kind, name, held=False)
        self._root = self.folder.parents[1]

    def read(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        """Those of `keys` that are stored and whole. No other row is read. Do not write to them."""
        wanted = set(keys)
        found: dict[str, np.ndarray] = {}
        with suppress(OSError):
            for path in sorted(self.folder.glob("*.arrays")):
                if wanted and (rows := _read(path, wanted)):
                    hold(self._root, path)
                    found |= rows
                    wanted -= rows.keys()
        return found

    def add(self, keys: Sequence[str], arrays: np.ndarray) -> dict[str, np.ndarray]:
        """Store a row of `arrays` for each key, if the disk takes them.

        Returns the rows by key: from the disk where possible, so that they take no memory of their own.
        """
        arrays, path = np.ascontiguousarray(arrays), self.folder / f"{uuid.uuid4().hex}.arrays"
        rows = dict(zip(keys, arrays, strict=True))
        index = np.array(
            [(key, _checksum(key, row)) for key, row in zip(keys, arrays, strict=True)],
            [("key", f"S{max(1, *map(len, keys))}"), ("checksum", "<u8")],
        )
        hold(self._root, path)
        make_room(self._root, arrays.nbytes)
        with unless_unwritable():
            self.folder.mkdir(mode=0o700, exist_ok=True)  # an empty one may have been removed
            with atomic_write(path, durable=False) as scratch, scratch.open("wb") as file:
                np.save(file, arrays)
                np.save(file, index)
        return rows | _read(path, set(keys))

    def free_bytes(self) -> int:
        """How much more the disk would take."""
        with suppress(OSError):
            if os.access(self.folder.parent, os.W_OK):
                return shutil.disk_usage(self.folder.parent).free
        return 0


def _read(path: Path, wanted: set[str]) -> dict[str, np.ndarray]:
    try:
        mapped = np.load(path, mmap_mode="r")
        with path.open("rb") as file:
            file.seek(mapped.offset + mapped.nbytes)
            index = [(key.decode(errors="replace"), checksum) for key, checksum in np.load(file).tolist()]
        rows = [row for row, (key, _) in enumerate(index) if key in wanted]
        arrays = np.asarray(mapped)
        chosen = [arrays[row] for row in rows] if arrays.nbytes > _MAPPED_BYTES else arrays[rows]
        pairs = zip((index[row] for row in rows), chosen, strict=True)
        return {key: array for (key, checksum), array in pairs if _checksum(key, array) == checksum}
    except Exception:  # a damaged header raises errors of many kinds
        return {}


def _checksum(key: str, array: np.ndarray) -> int:
    seed = xxh3_64_intdigest(f"{key} {array.dtype.str} {array.shape}".encode())
    return xxh3_64_intdigest(array.data, seed)
