"""How files are stored: all-or-nothing writes, and format numbers."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from metriclab.errors import InputError


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path to write, which then takes the place of `path` in one step.

    A kill or a failed write leaves the old file whole. The scratch file lies beside `path`, because a
    rename is atomic only within one file system. Unless `durable`, a power cut may damage the new file.
    """
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        if durable:
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
        _move(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def _move(source: Path, target: Path) -> None:
    """Windows refuses while either file is open, as in another job of a sweep or in a virus scanner."""
    for pause in (0.01, 0.05, 0.2, 0.5, 1):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def require_format(found: object, newest: int, path: Path) -> None:
    """Refuse a stored file whose format number this version cannot read."""
    if not isinstance(found, int):
        raise InputError(f"{path} has no format number, so metriclab did not write it.")
    if found > newest:
        raise InputError(
            f"{path} has format {found}, and this metriclab reads up to {newest}. Upgrade metriclab."
        )
