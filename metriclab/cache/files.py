"""Checksummed files and folders of the cache. Losing one costs only time."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_digest

from metriclab.cache.folders import cache_dir, temporary_root, warn_unusable
from metriclab.cache.layout import cache_root
from metriclab.cache.leases import exclusive
from metriclab.storage import atomic_write


@contextmanager
def unless_unwritable() -> Iterator[None]:
    """Give up a write that the disk refuses, and go on."""
    try:
        yield
    except OSError as error:
        warn_unusable(cache_root(), error.strerror or "the disk is full")


def write_cached(path: Path, contents: bytes) -> None:
    """Store `contents`, followed by their checksum, if the disk takes them."""
    with unless_unwritable(), atomic_write(path, durable=False) as scratch:
        scratch.write_bytes(contents + xxh3_64_digest(contents))


def read_cached(path: Path) -> bytes | None:
    """What `write_cached` stored, or None. A damaged file is removed, so that it is made again."""
    with suppress(OSError):
        stored = path.read_bytes()
        if xxh3_64_digest(contents := stored[:-8]) == stored[-8:]:
            return contents
        path.unlink()
    return None


def cached_folder(kind: str, name: str, fill: Callable[[Path], None]) -> Path:
    """A folder with the files that `fill(folder)` writes, which must be the same every time."""
    folder = cache_dir(kind, name)
    if _is_intact(folder):
        return folder
    fill(fresh := Path(tempfile.mkdtemp(dir=temporary_root())))
    # One by one, and by one run only: the others may be reading them.
    with unless_unwritable(), exclusive(folder.parents[1]):
        for file in [] if _is_intact(folder) else _names(fresh):
            (folder / file).parent.mkdir(mode=0o700, exist_ok=True)
            with atomic_write(folder / file, durable=False) as scratch:
                scratch.write_bytes((fresh / file).read_bytes())
        write_cached(folder / ".checksum", _checksum(fresh))
    return folder if _is_intact(folder) else fresh


def _is_intact(folder: Path) -> bool:
    with suppress(OSError):
        return read_cached(folder / ".checksum") == _checksum(folder)
    return False


def _checksum(folder: Path) -> bytes:
    files = (name.encode(errors="replace") + (folder / name).read_bytes() for name in _names(folder))
    return b"".join(map(xxh3_64_digest, files))


def _names(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*") if file.is_file())
