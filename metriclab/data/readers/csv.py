"""A user's photos, listed in a CSV, JSON Lines or Parquet file."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metriclab.data.readers.listed_photos import locate, mostly_missing
from metriclab.data.readers.locating import forward_slashes
from metriclab.data.samples import SPLITS, Samples, split_names
from metriclab.data.tables import Table, first_text, read_table
from metriclab.errors import InputError, unknown
from metriclab.messages import keyword
from metriclab.paths import IMAGE_SUFFIXES, require_data

BOX_COLUMNS = ("x0", "y0", "x1", "y1")
_SIDE = r"[12]$|\b[ab]$|left|right"  # what tells the two columns of a pair apart


def read_csv(
    root: str | Path,
    path_column: str = "path",
    label_column: str = "label",
    split_column: str | None = "split",
    group_column: str | None = "group",
    box_columns: Sequence[str] | None = BOX_COLUMNS,
    require_labels: bool = True,
    image_root: str | Path | None = None,
    camera_column: str | None = "camera",
) -> Samples:
    """Read photos that a CSV, JSON Lines or Parquet file lists (`data=csv`).

    The columns of the split, group, camera and box are optional under their default names, required under any
    other name, and ignored if None. Names match whatever their case.

    Args:
        root: The table's file.
        path_column: The column of the photos' paths. The default is "path", or else "file_name".
        label_column: The column of their classes. The default is "label".
        split_column: The column that says train, val, test, query or gallery. The default is "split".
        group_column: The column of groups, within which photos never match. The default is "group".
        box_columns: The four columns of a crop's left, top, right and bottom, in pixels. The default is
            "x0", "y0", "x1" and "y1".
        require_labels: By default every row needs a label. If False, a row without one gets "".
        image_root: The folder that the paths start from. The default is the table's own folder, or the one
            inside it that has the photos.
        camera_column: The column of cameras, for re-identification. The default is "camera".

    Returns:
        A row for each of the table's. No image is decoded.

    Raises:
        InputError: The file cannot be read, a column is missing, or a cell is wrong, whose line is named.
    """
    if box_columns is not None and (isinstance(box_columns, str) or len(box_columns) != 4):
        raise InputError(f"box_columns must name 4 columns (left, top, right, bottom), not {box_columns}.")
    root = require_data(root, "csv")
    table = read_table(root, [path_column, label_column] if require_labels else [path_column], required=False)
    if path_column == "path" and "path" not in table and "file_name" in table.header:
        path_column = "file_name"  # as in a Hugging Face image folder
    if require_labels:
        _refuse_pairs(table, path_column, label_column)
    for name in (path_column, label_column) if require_labels else (path_column,):
        if name not in table:
            settings = ", or set data.path_column and data.label_column" * require_labels
            raise InputError(
                f"{table.path}: {unknown('column', name, filter(None, table.header))} "
                f"Name the columns {path_column} and {label_column}{settings}."
            )
    blank = label_column not in table
    labels = np.full(len(table), "") if blank else table.text(label_column, not require_labels)
    splits = groups = cameras = places = boxes = None
    notes = []
    if split_column and _is_used(table, [split_column], ["split"]):
        splits = split_names(table.text(split_column, allow_blank=not require_labels))
        if (wrong := splits == "").any():
            problem = table.error(wrong, split_column, f"is not one of {', '.join(SPLITS)}.")
            notes.append(f"{problem}{'' if require_labels else ' Such rows are in no split.'}")
            splits = None if wrong.all() else splits
    if group_column and _is_used(table, [group_column], ["group"]):
        groups = table.text(group_column)
        if "" in groups:
            places = np.strings.add("line ", table.lines.astype(str))
        if group_column == "group" and not blank:
            notes += _category_note(table, label_column)
    taken = {keyword(name) for name in (label_column, split_column, group_column) if name} & {"camera"}
    if camera_column and camera_column not in taken and _is_used(table, [camera_column], ["camera"]):
        cameras = table.text(camera_column)
    if notes and require_labels:  # photos can be embedded all the same
        raise InputError(notes[0])
    if box_columns and _is_used(table, box_columns, BOX_COLUMNS):
        boxes = _boxes(table, box_columns)
    named = (path_column, label_column, split_column, group_column, camera_column, *(box_columns or ()))
    used = {keyword(name) for name in named if name}
    if unused := [name for name in table.header if name and keyword(name) not in used]:
        notes.append(f"Columns of {table.path.name} that are not used: {', '.join(unused)}.")
    paths = forward_slashes(table.text(path_column, allow_blank=False, last=True))
    paths, folder, found = locate(paths, table.path, image_root)
    if not require_labels and (missing := mostly_missing(paths, folder, 0.999)):  # training has its check
        raise InputError(missing)
    return Samples(
        paths, labels, folder, boxes, groups, places, splits, notes=(*found, *notes), cameras=cameras
    )


def _is_used(table: Table, names: Sequence[str], default: Sequence[str]) -> bool:
    """Whether optional columns hold anything. Asking a table for a column that it lacks is an error."""
    if list(names) == list(default) and not any(name in table for name in names):
        return False
    return any([first_text(table.cells(name)) for name in names])  # noqa: C419 (every name is checked)


def _refuse_pairs(table: Table, path_column: str, label_column: str) -> None:
    names = [keyword(name) for name in table.header]
    paired = [name for name in names if re.search(r"anchor|\bpos(itive)?\b|\bneg(ative)?\b", name)]
    if len(paired) < 2:
        firsts = zip(names, map(first_text, table.columns), strict=True)
        photos = [name for name, text in firsts if text.lower().endswith(IMAGE_SUFFIXES)]
        stems = Counter(re.sub(_SIDE, "", name) for name in photos)
        paired = [name for name in photos if stems[re.sub(_SIDE, "", name)] > 1]
    has_columns = path_column in table and label_column in table
    if len(paired) < 2 or (has_columns and keyword(path_column) not in paired):
        return
    if not has_columns or keyword(label_column) in paired or table.codes(label_column).max() < 2:
        raise InputError(
            f"{table.path} lists pairs or triplets ({', '.join(paired)}), not labels. "
            "Give one row for each photo, with a path and a label that the photos of one thing share."
        )


def _category_note(table: Table, label_column: str) -> list[str]:
    """A group is a few shots within a class. One that holds whole classes leaves them nothing to match."""
    classes, groups = table.codes(label_column) + 1, table.codes("group")
    one_group = np.empty(classes.max() + 1, groups.dtype)
    one_group[classes] = groups
    spread = np.bincount(classes, (groups != one_group[classes]) | (groups < 0)) > 0
    several = np.bincount(classes) > 1
    held = one_group[several & ~spread]
    note = (
        f"{table.path}: the column 'group' looks like a category: {len(held):,} classes lie within one "
        "group each, where photos never match each other. Set data.group_column=null. If they really "
        "are groups, rename the column and set that name."
    )
    return [note] if len(held) > max(0.9 * several.sum(), len(np.unique(held))) else []


def _boxes(table: Table, names: Sequence[str]) -> np.ndarray:
    boxes = np.stack([table.numbers(name) for name in names], axis=1)
    has_box = ~np.isnan(boxes).all(axis=1)
    for side, name in enumerate(names):
        if (wrong := has_box & ~np.isfinite(boxes[:, side])).any():
            raise table.error(wrong, name, "needs a number. Fill in all 4 sides of the box, or none.")
    for side in (2, 3):
        if (wrong := boxes[:, side] <= boxes[:, side - 2]).any():
            problem = f"is not above {names[side - 2]}. A box is left, top, right, bottom, in pixels."
            raise table.error(wrong, names[side], problem)
    if has_box.any() and boxes[has_box].max() <= 1:
        raise table.error(has_box, names[2], "looks like a fraction of the image. Give boxes in pixels.")
    return boxes
