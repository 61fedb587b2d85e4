"""Finds the photos that a list names, where it names them a little otherwise than the disk does."""

import os
import unicodedata
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from metriclab.data.readers.folder import SUFFIXES
from metriclab.data.readers.locating import existing_folder, is_clutter
from metriclab.errors import InputError

PROBES = 100  # rows, spread over the list, that stand for all of it
_NEAR = 200  # folders


def locate(
    paths: np.ndarray, listing: Path, image_root: str | Path | None
) -> tuple[np.ndarray, Path, list[str]]:
    """`paths` as the disk spells them, the folder that they are relative to, and notes.

    That folder is `image_root`, or else the list's own, or else the one near it that has the photos.
    """
    disk, root, notes = _Disk(), listing.parent.resolve(), []
    probes = _probes(paths)

    def found(folder: Path) -> int:
        return sum(bool(disk.spellings(folder, path)) for path in probes)

    if image_root is not None:
        beside = root / Path(image_root).expanduser()
        root = existing_folder(beside if beside.is_dir() else image_root)
    elif not found(root):
        fitting = [folder for folder in _folders_near(root) if 2 * found(folder) > len(probes)]
        names = [os.path.relpath(folder, root) for folder in fitting]
        if len(fitting) > 1:
            raise InputError(
                f"The photos of {listing} could be in {names[0]} or in {names[1]}. Set data.image_root."
            )
        if fitting:
            root, notes = fitting[0].resolve(), [f"Found the photos of {listing.name} in {names[0]}."]

    rows: np.ndarray | range = range(len(paths))
    if all(disk.spellings(root, path) in ([], [path]) for path in probes):
        letters = paths.view(np.uint32).reshape(len(paths), -1)
        rows = np.flatnonzero(letters.max(axis=1) > 127) if letters.max() > 127 else range(0)
    renamed = {}
    for row in rows:
        names = disk.spellings(root, path := str(paths[row]))
        if len(names) > 1:
            raise InputError(f"{listing}: '{path}' could be {names[0]} or {names[1]}. Give its full name.")
        if names and names != [path]:
            renamed[row] = names[0]
    if renamed:
        paths = paths.astype(np.result_type(paths, correct := np.array(list(renamed.values()))))
        paths[list(renamed)] = correct
    return paths, root, notes


def mostly_missing(paths: np.ndarray, root: Path, share: float = 0.5) -> str:
    """What to say if over `share` of many files are missing, or else "". A line each would hide the cause."""
    probes = _probes(paths)
    missing = [path for path in probes if not os.path.exists(root / path)]  # noqa: PTH110 (Path.exists can raise)
    if len(missing) <= max(share * len(probes), 5):
        return ""
    nearest = next((folder for folder in (root / missing[0]).parents if os.path.isdir(folder)), root)  # noqa: PTH112
    held = _Disk.names(nearest)
    there = ", ".join(held[:6]) + f" and {len(held) - 6:,} more" * (len(held) > 6) or "nothing"
    return (
        f"Most of the {len(paths):,} photos are missing, such as {root / missing[0]}. "
        f"{nearest} holds {there}. For a CSV, set data.image_root to the photos' folder."
    )


def _probes(paths: np.ndarray) -> list[str]:
    return paths[:: -(-len(paths) // PROBES)].tolist()


def _folders_near(root: Path) -> list[Path]:
    """Those in `root`, and those in them, as unpacking often nests a folder twice."""
    near = [root]
    for folder in near:
        if len(folder.parts) < len(root.parts) + 2:
            with suppress(OSError):
                inner = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())
                near += [folder / name for name in inner if not is_clutter(name)][: _NEAR - len(near)]
    return near[1:]


class _Disk:
    """Lists each folder once."""

    def __init__(self) -> None:
        self._entries = cache(self._list)

    def spellings(self, root: Path, path: str) -> list[str]:
        """The names of the files that `path` may mean: itself, or else with other accents or an extension."""
        if os.path.isfile(os.path.join(root, path)):  # noqa: PTH113, PTH118 (for speed)
            return [path]
        *folders, file = path.split("/")
        spelled = ""
        for name in folders:
            spelled += self._entries(root, spelled).get(_composed(name) + "/", [name])[0] + "/"
        return [spelled + name for name in self._entries(root, spelled).get(_composed(file), [])]

    @staticmethod
    def names(folder: Path) -> list[str]:
        try:
            return sorted(name for name in os.listdir(folder) if not is_clutter(name))  # noqa: PTH208
        except (OSError, ValueError):
            return []

    def _list(self, root: Path, folder: str) -> dict[str, list[str]]:
        entries = defaultdict(list)
        for name in self.names(root / folder):
            key = _composed(name)
            if key.lower().endswith(SUFFIXES):
                entries[key].append(name)
                entries[key.rpartition(".")[0]].append(name)
            else:
                entries[key + "/"].append(name)
        return entries


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
