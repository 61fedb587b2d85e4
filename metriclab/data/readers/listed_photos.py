"""Finds the photos that a list names, where it names them a little otherwise than the disk does."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from unicodedata import normalize

import numpy as np

from metriclab.data.readers.locating import is_clutter
from metriclab.errors import InputError
from metriclab.messages import some
from metriclab.paths import IMAGE_SUFFIXES, require_folder

SAMPLED_ROWS = 100  # rows, spread over the list, that stand for all of it
_NEAR = 200  # folders


def locate(
    paths: np.ndarray, listing: Path, image_root: str | Path | None
) -> tuple[np.ndarray, Path, list[str]]:
    """`paths` as the disk spells them, the folder that they are relative to, and notes.

    That folder is `image_root`, or else the list's own, or else the one near it that has the photos.
    """
    root, notes, sampled = listing.parent.resolve(), [], _sampled(paths)
    spellings = partial(_spellings, cache(_entries))  # each folder is listed once

    def found(folder: Path) -> int:
        return sum(bool(spellings(folder, path)) for path in sampled)

    if image_root is not None:
        beside = root / Path(image_root).expanduser()
        root = require_folder(beside if beside.is_dir() else image_root).resolve()
    elif not found(root):
        fitting = [folder for folder in _folders_near(root) if 2 * found(folder) > len(sampled)]
        names = [os.path.relpath(folder, root) for folder in fitting]
        if len(fitting) > 1:
            places = f"in {names[0]} or in {names[1]}"
            raise InputError(f"The photos of {listing} could be {places}. Set data.image_root.")
        if fitting:
            root, notes = fitting[0].resolve(), [f"Found the photos of {listing.name} in {names[0]}."]

    rows: np.ndarray | range = range(len(paths))
    if all(spellings(root, path) in ([], [path]) for path in sampled):
        letters = paths.view(np.uint32).reshape(len(paths), -1)
        rows = np.flatnonzero(letters.max(axis=1) > 127) if letters.max() > 127 else range(0)
    renamed = {}
    for row in rows:
        names = spellings(root, path := str(paths[row]))
        if len(names) > 1:
            raise InputError(f"{listing}: '{path}' could be {names[0]} or {names[1]}. Give its full name.")
        if names and names != [path]:
            renamed[row] = names[0]
    if renamed:
        paths = paths.astype(np.result_type(paths, correct := np.array(list(renamed.values()))))
        paths[list(renamed)] = correct
    return paths, root, notes


def mostly_missing(paths: np.ndarray, root: Path, fraction: float = 0.5) -> str:
    """What to say if over `fraction` of many files are missing, or else "". A list would hide the cause."""
    sampled = _sampled(paths)
    missing = [path for path in sampled if not os.path.exists(root / path)]  # noqa: PTH110 (Path.exists can raise)
    if len(missing) <= max(fraction * len(sampled), 5):
        return ""
    nearest = next((folder for folder in (root / missing[0]).parents if os.path.isdir(folder)), root)  # noqa: PTH112
    there = some(_names(nearest), 6) or "nothing"
    return (
        f"Most of the {len(paths):,} photos are missing, such as {root / missing[0]}. "
        f"{nearest} holds {there}. For a CSV, set data.image_root to the photos' folder."
    )


def _sampled(paths: np.ndarray) -> list[str]:
    return paths[:: -(-len(paths) // SAMPLED_ROWS)].tolist()


def _folders_near(root: Path) -> list[Path]:
    """Those in `root`, and those in them, as unpacking often nests a folder twice."""
    near = [root]
    for folder in near:
        if len(folder.parts) < len(root.parts) + 2:
            with suppress(OSError), os.scandir(folder) as scan:
                inner = sorted(entry.name for entry in scan if entry.is_dir() and not is_clutter(entry.name))
                near += [folder / name for name in inner[: _NEAR - len(near)]]
    return near[1:]


def _spellings(entries: Callable[[Path, str], dict[str, list[str]]], root: Path, path: str) -> list[str]:
    """The names of the files that `path` may mean: itself, or else with other accents or an extension."""
    if os.path.isfile(os.path.join(root, path)):  # noqa: PTH113, PTH118 (for speed)
        return [path]
    *folders, file = path.split("/")
    spelled = ""
    for name in folders:
        spelled += entries(root, spelled).get(normalize("NFC", name) + "/", [name])[0] + "/"
    return [spelled + name for name in entries(root, spelled).get(normalize("NFC", file), [])]


def _entries(root: Path, folder: str) -> dict[str, list[str]]:
    """The names in a folder, under each way in which a list may give them."""
    entries = defaultdict(list)
    for name in _names(root / folder):
        key = normalize("NFC", name)
        for alias in (key, key.rpartition(".")[0]) if key.lower().endswith(IMAGE_SUFFIXES) else (key + "/",):
            entries[alias].append(name)
    return entries


def _names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not is_clutter(name))  # noqa: PTH208
    except (OSError, ValueError):
        return []
