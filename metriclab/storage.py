"""How files are stored: where the cache lives, all-or-nothing writes, and format numbers."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from metriclab.errors import InputError


def cache_dir(*parts: str) -> Path:
    """A folder of the cache, created if need be. All of the cache can be deleted between runs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "metriclab")
    folder = Path(os.environ.get("METRICLAB_CACHE") or default, *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write, which then takes the place of `path` in one step.

    A kill or a failed write leaves the old file whole. The scratch file lies beside `path`, because a
    rename is atomic only within one file system.
    """
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def require_format(found: object, newest: int, path: Path) -> None:
    """Refuse a stored file whose format number this version cannot read."""
    if not isinstance(found, int):
        raise InputError(f"{path} has no format number, so metriclab did not write it.")
    if found > newest:
        raise InputError(
            f"{path} has format {found}, and this metriclab reads up to {newest}. Upgrade metriclab."
        )
