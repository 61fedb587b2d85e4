"""The cache's folders, and what stands in for them when the cache cannot be used."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from metriclab.cache.layout import cache_root, make_private, size_limit
from metriclab.cache.leases import hold


def cache_dir(*parts: str, held: bool = True) -> Path:
    """A private folder of the cache or, if it cannot be created, a temporary one. It may be read-only.

    `parts` are a kind and a folder's name, as `layout` knows them. If `held`, all in it counts as in use.
    """
    size_limit()  # a mistyped limit is reported before the work, not after it
    root = cache_root()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        make_private(root)
        if held:
            hold(root, root.joinpath(*parts))
        return _created(root, parts)
    except OSError as error:
        warn_unusable(root, error.strerror)
        return _created(temporary_root(), parts)


@cache
def temporary_root() -> Path:
    """A private folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="metriclab-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def warn_unusable(root: Path, cause: str | None) -> None:
    """Say, once, that the cache at `root` takes nothing more."""
    from metriclab.console import say

    say(f"Cannot write to the cache in {root} ({cause}), which costs time. METRICLAB_CACHE moves it.")


def _created(folder: Path, parts: tuple[str, ...]) -> Path:
    for part in parts:
        folder /= part
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder
