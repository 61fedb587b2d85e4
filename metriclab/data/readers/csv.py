"""A user's photos, listed in a CSV."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metriclab.data.readers.locating import forward_slashes
from metriclab.data.samples import SPLITS, Samples, split_names
from metriclab.data.tables import Table, UnknownColumn, keyword, read_table
from metriclab.errors import InputError

BOX_COLUMNS = ("x0", "y0", "x1", "y1")


def read_csv(
    root: str | Path,
    path_column: str = "path",
    label_column: str = "label",
    split_column: str | None = "split",
    group_column: str | None = "group",
    box_columns: Sequence[str] | None = BOX_COLUMNS,
    require_labels: bool = True,
) -> Samples:
    """Read the file `root`, whose paths are relative to its folder.

    Split, group and box are optional under their default names, required under others, and ignored if None.
    """
    if box_columns is not None and (isinstance(box_columns, str) or len(box_columns) != 4):
        raise InputError(f"box_columns must name 4 columns (left, top, right, bottom), not {box_columns}.")
    try:
        table = read_table(root, [path_column, label_column] if require_labels else [path_column])
    except UnknownColumn as error:
        settings = ", or set data.path_column and data.label_column" * require_labels
        raise InputError(f"{error} Name the columns {path_column} and {label_column}{settings}.") from None
    paths = forward_slashes(table.text(path_column, allow_blank=False))
    labels = (
        table.text(label_column, not require_labels) if label_column in table else np.full(len(table), "")
    )
    splits = groups = places = boxes = None
    notes = []
    if split_column and _is_used(table, [split_column], ["split"]):
        splits = split_names(table.text(split_column, allow_blank=not require_labels))
        if (wrong := splits == "").any():
            problem = table.error(wrong, split_column, f"is not one of {', '.join(SPLITS)}.")
            if require_labels:
                raise problem
            notes.append(f"{problem} Such rows are in no split.")  # photos can be embedded without one
            splits = None if wrong.all() else splits
    if group_column and _is_used(table, [group_column], ["group"]):
        groups = table.text(group_column)
        if "" in groups:
            places = np.strings.add("line ", table.lines.astype(str))
    if box_columns and _is_used(table, box_columns, BOX_COLUMNS):
        boxes = _boxes(table, box_columns)
    used = {
        keyword(name)
        for name in (path_column, label_column, split_column, group_column, *(box_columns or ()))
        if name
    }
    if unused := [name for name in table.header if name and keyword(name) not in used]:
        notes.append(f"Columns of {table.path.name} that are not used: {', '.join(unused)}.")
    folder = table.path.parent.resolve()
    return Samples(
        paths, labels, folder, boxes=boxes, groups=groups, places=places, splits=splits, notes=tuple(notes)
    )


def _is_used(table: Table, names: Sequence[str], default: Sequence[str]) -> bool:
    """Whether optional columns hold anything. Asking a table for a column that it lacks is an error."""
    if list(names) == list(default) and not any(name in table for name in names):
        return False
    columns = [table.index(name) for name in names]
    return any(table.cells[:, columns].flat)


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
