"""A user's photos, in one folder for each class."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from metriclab.data.readers.locating import existing_folder, is_clutter
from metriclab.data.samples import Samples, split_name
from metriclab.errors import InputError

# HEIC cannot be decoded. It is listed so that the check names those photos, and none goes missing in silence.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff"),
    *(".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)


def read_folder(root: str | Path, label_depth: int | None = None) -> Samples:
    """An image's label is the path of its folder, such as `shoes/boot-17`, or its first `label_depth` levels.

    Top folders named train, val and test (or query and gallery) are the data's own split.
    """
    samples = scan_folder(root, label_depth)
    loose = samples.labels == ""
    if loose.all():
        raise InputError(
            f"{root} has images but no class folders. Put each class in a folder, or use data=csv."
        )
    if not loose.any():
        return samples
    note = f"Passed over {loose.sum():,} image(s) in no class folder, such as {samples.paths[loose][0]}."
    return replace(samples.take(~loose), notes=(note,))


def scan_folder(root: str | Path, label_depth: int | None = None) -> Samples:
    """Every image under `root`, in order of path. One that is in no class folder has the label ""."""
    if label_depth is not None and label_depth < 1:
        raise InputError(f"label_depth must be 1 or more, not {label_depth}.")
    root = existing_folder(root)
    try:
        listing = dict(_walk(root, (), frozenset()))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not listing:
        raise InputError(f"There are no images in {root} or the folders under it.")
    counts = [len(names) for names in listing.values()]
    level = _split_level(root, list(listing))
    labels = ["/".join(folder[0 if level is None else level + 1 :][:label_depth]) for folder in listing]
    splits = None if level is None else [split_name("".join(folder[level : level + 1])) for folder in listing]
    return Samples(
        np.array(["/".join((*folder, name)) for folder, names in listing.items() for name in names]),
        np.repeat(labels, counts),
        root,
        splits=None if splits is None else np.repeat(splits, counts),
    )


def _walk(
    folder: Path, parts: tuple[str, ...], above: frozenset[Path]
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each folder that holds images, with their names. Links are followed, unless to a folder `above`."""
    if folder in above:
        return
    images, inner = [], {}
    with os.scandir(folder) as scan:
        for entry in scan:
            if is_clutter(name := entry.name):
                continue
            if entry.is_dir():
                inner[name] = (folder / name).resolve() if entry.is_symlink() else folder / name
            elif name.lower().endswith(SUFFIXES):
                images.append(name)
    if images:
        yield parts, sorted(images)
    for name in sorted(inner):
        yield from _walk(inner[name], (*parts, name), above | {folder})


def _split_level(root: Path, folders: list[tuple[str, ...]]) -> int | None:
    """How deep the train, val and test folders lie, if there are any. They may be wrapped in one folder."""
    for level in (0, 1):
        names = {folder[level] for folder in folders if len(folder) > level}
        # A folder named train with photos directly in it is a class, perhaps beside bus and car.
        parts = {folder[level] for folder in folders if len(folder) > level + 1 and split_name(folder[level])}
        others = sorted(name for name in names if not split_name(name))
        if (parts or len(names) > 1) and not others:
            return level
        if len(parts) > 1:
            raise InputError(
                f"{root} is divided into {' and '.join(sorted(parts))}, but has images in '{others[0]}'. "
                "Move that folder into one of them, or away."
            )
        if len(names) > 1:
            break
    return None
