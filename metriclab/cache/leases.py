"""Evicts the least recently used entries, and spares those that a live run in any process uses.

A run lists what it uses in a file, its lease, beside a lock that it holds. The system frees the lock of a
killed run.
"""

import atexit
import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from metriclab.cache.layout import LEASES, Entry, entries, size_limit


class _Lease:
    def __init__(self) -> None:
        self.lists: dict[Path, Path] = {}  # by the cache's root
        self.paths: set[Path] = set()
        self.locks = ExitStack()

    def add(self, root: Path, path: Path) -> None:
        with exclusive(root):
            if root not in self.lists:
                listing = root / LEASES / f"{uuid.uuid4().hex}.lease"
                self.locks.enter_context(_lock(listing.with_suffix(".lock"), timeout=0))
                self.lists[root] = listing
            with self.lists[root].open("a", encoding="utf-8") as file:
                print(path.relative_to(root).as_posix(), file=file)
            self.paths.add(path)

    def end(self) -> None:
        for path in self.paths:
            _touch(path)
        self.locks.close()
        for root in self.lists:
            make_room(root)


_of_process = _Lease()
atexit.register(_of_process.end)
_current: ContextVar[_Lease] = ContextVar("lease", default=_of_process)


@contextmanager
def cache_lease() -> Iterator[None]:
    """What is used inside is spared until the block ends. Outside any, it is until the process ends."""
    token = _current.set(lease := _Lease())
    try:
        yield
    finally:
        _current.reset(token)
        lease.end()


def hold(root: Path, path: Path) -> None:
    """Mark a file or folder of the cache at `root` as in use. It need not exist yet."""
    if path not in _current.get().paths:
        with suppress(OSError):
            _current.get().add(root, path)
        _touch(path)


def make_room(root: Path, size: int = 0) -> None:
    """Bring the cache, with `size` more bytes, within its limit, as far as that is possible."""
    with suppress(OSError):
        shrink(root, size_limit() - size)


def shrink(root: Path, size: float) -> None:
    """Remove entries until those left take under `size` bytes, or are all in use."""
    with exclusive(root):
        used, stored = _in_use(root), entries(root)
        total = sum(entry.size for entry in stored)
        for entry in stored:
            if total >= size and used.isdisjoint([entry.path, *entry.path.parents]):
                with suppress(OSError):
                    _remove(entry)
                    total -= entry.size


def _remove(entry: Entry) -> None:
    for file in entry.files:
        file.unlink(missing_ok=True)
    for folder, _, _ in os.walk(entry.path if entry.path.is_dir() else entry.path.parent, topdown=False):
        with suppress(OSError):  # it holds something else
            Path(folder).rmdir()


def _in_use(root: Path) -> set[Path]:
    used = set()
    for listing in (root / LEASES).glob("[0-9a-f]" * 32 + ".lease"):
        try:
            with _lock(listing.with_suffix(".lock"), timeout=0):
                listing.unlink()
            listing.with_suffix(".lock").unlink(missing_ok=True)
        except TimeoutError:
            used |= {root / line for line in listing.read_text("utf-8", "replace").splitlines()}
    return used


def exclusive(root: Path) -> AbstractContextManager[object]:
    """The lock on the whole cache. It keeps an entry from being evicted while a run adds it to its lease."""
    (root / LEASES).mkdir(mode=0o700, exist_ok=True)
    return _lock(root / LEASES / "all.lock", timeout=60)


def _lock(path: Path, timeout: float) -> AbstractContextManager[object]:
    from filelock import FileLock

    return FileLock(path, timeout=timeout, thread_local=False)


def _touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)
