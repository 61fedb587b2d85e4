"""A user's photos, in one folder for each class."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from metriclab.data.readers.locating import is_clutter
from metriclab.data.samples import Samples, split_name
from metriclab.errors import InputError, listed
from metriclab.messages import keyword, some
from metriclab.paths import IMAGE_SUFFIXES, require_data

OTHER_PICTURES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".iiq", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw"),
    *(".rw2", ".srw", ".x3f", ".dcm", ".eps", ".exr", ".fits", ".jp2", ".jxl", ".psd", ".svg", ".tga"),
)
FEW = 5  # top folders that may be parts, days or cameras; twice as many, if they hold more names than that

Parts = tuple[str, ...]


def read_folder(root: str | Path, label_depth: int | None = None, require_labels: bool = True) -> Samples:
    """Read photos that lie in one folder for each class (`data=folder`).

    An image's label is the path of its folder, such as `shoes/boot-17`. Top folders named train, val and test
    (or query and gallery) are the data's own split.

    Args:
        root: The folder that holds the class folders.
        label_depth: How many levels of nested folders make the label. A negative number counts from the
            innermost, and the default is all of them.
        require_labels: By default, images in no class folder are skipped and doubtful labels are refused. If
            False, those images get the label "", and doubtful labels get only a note.

    Returns:
        A row for each image, with notes on what was skipped. No image is decoded.

    Raises:
        InputError: The folder is missing or has no images, or its layout leaves the labels or split in doubt.
    """
    if label_depth == 0:
        raise InputError(
            "label_depth cannot be 0. Give 1 for the first level of folders, or -1 for the last."
        )
    root = require_data(root, "folder").resolve()
    passed_over: list[str] = []
    try:
        listing = dict(_walk(root, (), frozenset(), passed_over))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    notes = ["Passed over:", *listed(passed_over)] if passed_over else []
    if not listing:
        raise InputError("\n".join([f"There are no images in {root} or the folders under it.", *notes[:6]]))
    counts = [len(names) for names in listing.values()]
    level = _split_level(root, list(listing))
    kept = slice(label_depth) if (label_depth or 1) > 0 else slice(label_depth, None)
    labels = ["/".join(folder[0 if level is None else level + 1 :][kept]) for folder in listing]
    splits = None if level is None else [split_name("".join(folder[level : level + 1])) for folder in listing]
    if label_depth is None:
        notes += _recurring_names(root, set(labels), refuse=require_labels)
    samples = Samples(
        np.array(["/".join((*folder, name)) for folder, names in listing.items() for name in names]),
        np.repeat(labels, counts),
        root,
        splits=None if splits is None else np.repeat(splits, counts),
        notes=tuple(notes),
    )
    if not require_labels or not (loose := samples.labels == "").any():
        return samples
    if loose.all():
        raise InputError(
            f"{root} has images but no class folders. Put each class in a folder, or use data=csv."
        )
    note = f"Passed over {loose.sum():,} image(s) in no class folder, such as {samples.paths[loose][0]}."
    return replace(samples.take(~loose), notes=(*notes, note))


def _walk(
    folder: Path, parts: Parts, above: frozenset[Path], passed_over: list[str]
) -> Iterator[tuple[Parts, list[str]]]:
    """Each folder that holds images, with their names. Links are followed, unless to a folder `above`."""
    if folder in above:
        return
    images, others, inner = [], [], {}
    with os.scandir(folder) as scan:
        for entry in scan:
            if is_clutter(name := entry.name):
                continue
            if entry.is_dir():
                inner[name] = (folder / name).resolve() if entry.is_symlink() else folder / name
            elif name.lower().endswith(IMAGE_SUFFIXES):
                images.append(name)
            elif entry.is_file():
                others.append(name)
            else:
                passed_over.append(f"{'/'.join((*parts, name))}: a link that leads to no file or folder")
    if images or inner:  # a camera may keep a RAW file beside each JPEG, and then nothing is missed
        stems = {name.rpartition(".")[0] for name in images}
        others = [
            n for n in others if n.lower().endswith(OTHER_PICTURES) and n.rpartition(".")[0] not in stems
        ]
    if others:
        what = f"{len(others):,} file(s) in no format that can be read, such as {min(others)}"
        passed_over.append(f"{'/'.join(parts) or '.'}: {what}; convert photos to JPEG, PNG or TIFF")
    elif parts and not (images or inner):
        passed_over.append(f"{'/'.join(parts)}: an empty folder")
    if images:
        yield parts, sorted(images)
    for name in sorted(inner):
        yield from _walk(inner[name], (*parts, name), above | {folder}, passed_over)


def _recurring_names(root: Path, labels: set[str], refuse: bool) -> list[str]:
    """Refuse folders such as train/CLASS and eval/CLASS, which would make two classes of each.

    Names under many folders are more likely views of items, or a numbering, and get a note.
    """
    paths = [label.split("/") for label in labels]
    depth, notes = max(map(len, paths)), []
    for cut in (*range(1, depth), -1):
        inside = defaultdict(set)
        for path in paths:
            if path[:cut] and path[cut:]:
                inside["/".join(path[:cut])].add(keyword("/".join(path[cut:])))
        counts = Counter(name for names in inside.values() for name in names)
        recurring = {name for name, count in counts.items() if count > 1}
        tops = sorted(top for top, names in inside.items() if names & recurring)
        mostly = sum(2 * len(inside[top] & recurring) >= len(inside[top]) for top in tops)
        beside_a_split = any(split_name(top.rpartition("/")[2]) for top in tops)
        if len(recurring) < 2 or not (beside_a_split or 4 * mostly >= len(inside)):
            continue
        outer = cut if cut > 0 else depth - 1
        note = (
            f"{len(recurring):,} folder names, such as '{min(recurring)}', recur under {some(tops, 2)}, so "
            "one class may count as several. If those are a split, put it on top and name them train, val "
            f"and test. Otherwise set data.label_depth: {outer - depth} joins folders of one name, "
            f"data.label_depth={outer} makes one class of all of {tops[0]}, and {depth} keeps them apart."
        )
        few = len(tops) <= (2 * FEW if len(recurring) >= len(tops) else FEW)
        if refuse and (few or all(map(split_name, recurring))):
            raise InputError(f"{root}: {note}")
        notes = [note]
    return notes


def _split_level(root: Path, folders: list[Parts]) -> int | None:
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
