"""A checksummed file of plain arrays and JSON, laid out as safetensors, with room for records at its end."""

import json
import mmap
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from metriclab.errors import InputError
from metriclab.storage import atomic_write, require_format

_BLOCK = 2**16  # bytes under one checksum, so that a large array can be verified where it is used
_SMALL = 2**22  # bytes of an array that is verified on opening
_ALIGNED = 64
_TYPES = {"U8": "uint8", "U32": "uint32", "I64": "int64", "U64": "uint64", "F32": "float32"}


class Damaged(InputError):
    """The error for an archive that is incomplete or fails a checksum."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged: {cause}. Restore it from a copy, or make it again.")


class Archive:
    """Opening one maps it, and reads only its small arrays. It stays as it was if the file is changed.

    Its `header` is the JSON under the metadata `key`. Files of format 1 have no checksums and no records.
    """

    def __init__(self, path: Path, key: str, newest: int) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                start = 8 + min(int.from_bytes(file.read(8), "little"), 10**8)
                layout = json.loads(file.read(start - 8))
                self.header = json.loads(text := layout.pop("__metadata__")[key])
                require_format(self.header["format"], newest, path)
                length_word = file.read(8)  # before mapping, so that all that it counts has been written
                self._mapping = _mapped(file)
            content = as_array(self._mapping)
            self._arrays = {name: _array(content[start:], **place) for name, place in layout.items()}
            self._start, self._end = start, start + max(place["data_offsets"][1] for place in layout.values())
            self._unverified: dict[str, bytearray] = {}
            self.records: list[bytes] = []
            if self.header["format"] > 1:
                self._arrays["header"] = as_array(text.encode())
                self._verify_small()
                self._read_records(length_word, content)
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            raise Damaged(path, f"it is incomplete, or not a {key.replace('.', ' ')}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def get(self, name: str, dtype: str = "uint8", axes: int = 1, verified: bool = True) -> np.ndarray:
        """The array. Unless it is `verified` now, call `verify` for each part before using it."""
        array = self._arrays.get(name)
        if array is None or (array.dtype, array.ndim) != (dtype, axes):
            raise Damaged(self.path, f"'{name}' is missing, or of the wrong type")
        if verified:
            self.verify(name)
        return array

    def verify(self, name: str, start: int = 0, stop: int | None = None) -> None:
        """Refuse the array if these of its bytes are damaged. Threads may call it at once."""
        if (pending := self._unverified.get(name)) is None:
            return
        block, end = start // _BLOCK, len(pending) if stop is None else -(-stop // _BLOCK)
        while (block := pending.find(1, block, end)) >= 0:
            content = _bytes_of(self._arrays[name])[block * _BLOCK : (block + 1) * _BLOCK]
            if xxh3_64_intdigest(content) != self._arrays[f"checksums.{name}"].item(block):
                raise Damaged(self.path, f"'{name}' does not match its checksum")
            pending[block] = 0

    def verify_all(self) -> None:
        for name in self._unverified:
            self.verify(name)

    def release(self) -> None:
        """Stop counting what has been read so far as this process's memory. It can still be read."""
        if not isinstance(self._mapping, bytes):
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def append(self, record: bytes) -> None:
        """Add a record, or nothing if killed. Nobody may have changed the file since it was opened."""
        framed = frame(record)
        with self.path.open("r+b") as file:
            for place, content in [
                (self._end + self._appended, framed),
                (self._start, _length_word(self._appended + len(framed))),
            ]:
                file.seek(place)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())

    def _verify_small(self) -> None:
        for name, array in self._arrays.items():
            if not name.startswith(("checksums.", "appended")):
                self._unverified[name] = bytearray([1]) * -(-array.nbytes // _BLOCK)
                if self._arrays[f"checksums.{name}"].shape != (len(self._unverified[name]),):
                    raise ValueError(name)
                if array.nbytes <= _SMALL:
                    self.verify(name)

    def _read_records(self, length_word: bytes, content: np.ndarray) -> None:
        self._appended = int.from_bytes(length_word[:5], "little")
        self.records = list(unframe(content[self._end : self._end + self._appended].tobytes()))
        if length_word != _length_word(sum(len(record) + 16 for record in self.records)):
            raise Damaged(self.path, "what was added to it does not match its checksum")


def write_archive(path: Path, key: str, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Replace `path` in one step. It keeps its permissions."""
    text, names = json.dumps(header), {dtype: name for name, dtype in _TYPES.items()}
    covered = arrays | {"header": as_array(text.encode())}
    arrays = arrays | {f"checksums.{name}": _checksums(array) for name, array in covered.items()}
    arrays = {"appended": as_array(_length_word(0).ljust(_ALIGNED, b"\0"))} | arrays
    # In this order each array starts at a multiple of whichever power of two divides its size.
    ordered = sorted(arrays.items(), key=lambda item: -np.gcd(item[1].nbytes, _ALIGNED))
    ends = np.cumsum([0, *(array.nbytes for _, array in ordered)]).tolist()
    layout = {"__metadata__": {key: text}} | {
        name: {"dtype": names[array.dtype.name], "shape": array.shape, "data_offsets": ends[at : at + 2]}
        for at, (name, array) in enumerate(ordered)
    }
    front = json.dumps(layout, separators=(",", ":")).encode()
    front += b" " * (-(len(front) + 8) % _ALIGNED)
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        if path.exists():
            shutil.copymode(path, scratch)
        file.write(len(front).to_bytes(8, "little") + front)
        for _, array in ordered:  # Linux caches a large write in large pages, which a search then maps whole
            file.writelines(_blocks(array))


def arrays_in(safetensors: bytes | memoryview) -> dict[str, memoryview]:
    """The bytes of each array in a safetensors file, whatever its type."""
    content, start = memoryview(safetensors), 8 + int.from_bytes(safetensors[:8], "little")
    layout = json.loads(bytes(content[8:start]))
    layout.pop("__metadata__", None)
    return {name: content[start:][slice(*place["data_offsets"])] for name, place in layout.items()}


def frame(record: bytes) -> bytes:
    return len(record).to_bytes(8, "little") + xxh3_64_digest(record) + record


def unframe(content: bytes) -> Iterator[bytes]:
    """The records that `frame` made, up to the first that is not whole."""
    at = 0
    while True:
        record = content[at + 16 : at + 16 + int.from_bytes(content[at : at + 8], "little")]
        if xxh3_64_digest(record) != content[at + 8 : at + 16]:
            return
        yield record
        at += 16 + len(record)


def as_array(content: bytes | memoryview) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


def _mapped(file: BinaryIO) -> Any:
    if sys.platform == "win32":  # where nobody could replace a file that is mapped
        file.seek(0)
        return file.read()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _array(content: np.ndarray, dtype: str, shape: list[int], data_offsets: list[int]) -> np.ndarray:
    return content[slice(*data_offsets)].view(_TYPES[dtype]).reshape(shape)


def _length_word(appended: int) -> bytes:
    """The length of the records and its checksum, in one word, which is written all at once."""
    length = appended.to_bytes(5, "little")
    return length + xxh3_64_digest(length)[:3]


def _checksums(array: np.ndarray) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, _blocks(array)), np.uint64)


def _blocks(array: np.ndarray) -> Iterator[memoryview]:
    content = _bytes_of(array)
    return (content[at : at + _BLOCK] for at in range(0, len(content), _BLOCK))


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
