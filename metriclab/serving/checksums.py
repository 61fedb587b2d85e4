"""A CRC-32 for each block of an index's arrays, so that a block can be verified when it is first used."""

import zlib
from pathlib import Path

import numpy as np

from metriclab.errors import InputError

BLOCK = 2**16  # bytes


def checksums_of(array: np.ndarray) -> np.ndarray:
    content = _bytes_of(array)
    return np.array([zlib.crc32(content[at : at + BLOCK]) for at in range(0, len(content), BLOCK)], np.int64)


def unverified(start: int = 0, stop: int | None = None) -> None:
    """Stands for the `Verifier` of an array that has no checksums."""


class Verifier:
    """Call it with a range of rows, by default all, before reading them. Threads may share one."""

    def __init__(self, array: np.ndarray, checksums: np.ndarray, name: str, file: Path) -> None:
        self._content, self._checksums, self._name, self._file = _bytes_of(array), checksums, name, file
        self._row_bytes = array.nbytes // max(len(array), 1)
        self._verified = bytearray(-(-array.nbytes // BLOCK))
        if len(checksums) != len(self._verified):
            raise self._damaged()

    def __call__(self, start: int = 0, stop: int | None = None) -> None:
        block = start * self._row_bytes // BLOCK
        end = len(self._verified) if stop is None else -(-stop * self._row_bytes // BLOCK)
        while (block := self._verified.find(0, block, end)) >= 0:
            if zlib.crc32(self._content[block * BLOCK : (block + 1) * BLOCK]) != self._checksums[block]:
                raise self._damaged()
            self._verified[block] = 1

    def _damaged(self) -> InputError:
        return InputError(
            f"{self._file} is damaged: '{self._name}' does not match its checksum. "
            "Restore it from a copy, or build it again with --rebuild."
        )


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
