"""Where the cache lies, how large it may be, and which of the files there are metriclab's."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from metriclab.errors import InputError

DEFAULT_GB = 20
KINDS = {
    "tokens": "what a transformer's fixed blocks give",
    "features": "what an untrained backbone gives",
    "models": "untrained backbones, and the graphs of read-only runs",
    "reduced": "reduced copies of large photos",
    "checked": "results of the image check",
    "glyphs": "the default data set",
}
LEASES = "leases"  # the folder in which live runs list what they use

# The cache may share its folder with anything, so only KIND/FOLDER/**/FILE with these names is ever removed.
_FOLDER = re.compile(r"[0-9a-f]{24}|v\d+-(pillow\d.*|\d+x\d+-seed\d+)")
_FILE = re.compile(r"[0-9a-f]{32}[-\w]*\.\w+|\d+\.png|\.checksum")
_PARTIAL = re.compile(r"^\.(.+)\.[0-9a-f]{8}\.partial$")


@dataclass(frozen=True)
class Entry:
    """What is removed as a whole: one file of features or tokens, or one folder of another kind."""

    kind: str
    path: Path
    files: list[Path]
    size: int  # in bytes
    used: float  # when it last was


def cache_root() -> Path:
    """The cache's folder. If there is no home to put it in, a path that cannot be created."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "metriclab")
    try:
        return Path(os.environ.get("METRICLAB_CACHE") or default).expanduser().absolute()
    except RuntimeError:
        return Path(os.devnull, "metriclab")


def size_limit() -> float:
    """The most that the cache keeps, in bytes."""
    typed = os.environ.get("METRICLAB_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if float(typed) >= 0:
            return float(typed) * 1e9
    raise InputError(f"METRICLAB_CACHE_GB is {typed!r}. Set it to a number of gigabytes, such as 50.")


def make_private(root: Path) -> None:
    """Close the cache's folders to other users, except those that also hold somebody's own files."""
    for kind in KINDS:
        own = _folders(root / kind)
        for folder in own + [root / kind] * (own == _children(root / kind)):
            _restrict_to_owner(folder)
    if all(child.name in (*KINDS, LEASES) for child in _children(root)):
        _restrict_to_owner(root)


def entries(root: Path) -> list[Entry]:
    """All that metriclab has put under `root`, least recently used first."""
    found = []
    for kind in KINDS:
        for folder in _folders(root / kind):
            files = dict(_files(folder))
            if kind in ("features", "tokens") and files:
                for file, status in files.items():
                    path = file.with_name(_PARTIAL.sub(r"\1", file.name))
                    found.append(Entry(kind, path, [file], status.st_size, status.st_mtime))
            else:
                size = sum(status.st_size for status in files.values())
                with suppress(OSError):
                    found.append(Entry(kind, folder, list(files), size, folder.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _folders(parent: Path) -> list[Path]:
    try:
        named = (child for child in _children(parent) if _FOLDER.fullmatch(child.name))
        return [child for child in named if child.is_dir() and not child.is_symlink()]
    except OSError:
        return []


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for parent, _, names in os.walk(folder):
        for name in names:
            if _FILE.fullmatch(_PARTIAL.sub(r"\1", name)):
                with suppress(OSError):
                    yield (file := Path(parent, name)), file.lstat()


def _restrict_to_owner(folder: Path) -> None:
    with suppress(OSError):
        if (mode := folder.stat().st_mode) & 0o077:
            folder.chmod(mode & 0o700)
