"""What the readers share: finding a data set's folder, and reading its index files."""

from pathlib import Path

import numpy as np

from metriclab.data.table_files import read_text
from metriclab.errors import InputError
from metriclab.paths import require_folder


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that systems leave among a user's own."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def folders_with(root: Path, *markers: str) -> list[Path]:
    """The nearest folders that hold one of `markers`: `root`, or else its children, or else its parent."""
    children = (path for path in root.glob("*/") if not is_clutter(path.name))
    for level in ([root], children, [root.parent]):
        if found := sorted(folder for folder in level if any(any(folder.glob(m)) for m in markers)):
            return found
    return []


def find_root(root: str | Path, name: str, *markers: str) -> Path:
    """The folder of the data set `name`, known by any of `markers`, at or next to `root`."""
    found = folders_with(require_folder(root).resolve(), *markers)
    if not found:
        raise InputError(
            f"{root} does not hold {name}: it has no {' or '.join(markers)}. Set data.root to its folder."
        )
    if len(found) > 1:
        raise InputError(f"{name} could be in {found[0]} or in {found[1]}. Set data.root to one of them.")
    return found[0]


def read_index(path: Path, *types: type, header: str | None = None) -> list[np.ndarray]:
    """The columns of a benchmark's list, whose fields are separated by spaces.

    `types` has int, float or str for each column. Spaces may stand inside the first column of str. If there
    is a `header` line, known by its first word, the rows start below it.
    """
    lines = read_text(path).split("\n")
    start = next((i + 1 for i, line in enumerate(lines[:5]) if line.lower().split()[:1] == [header]), 0)
    before = types.index(str) if str in types else len(types) - 1
    rows = []
    for number, line in enumerate(lines[start:], start + 1):
        if fields := line.strip().split(None, before):
            fields[-1:] = fields[-1].rsplit(None, len(types) - 1 - before)
            try:
                rows.append([kind(field) for kind, field in zip(types, fields, strict=True)])
            except ValueError:
                raise InputError(
                    f"{path}, line {number}: expected {' '.join(kind.__name__ for kind in types)}, "
                    f"found {line[:80]!r}. Restore the file from the data set's archive."
                ) from None
    if not rows:
        raise InputError(f"{path} lists nothing. Restore the file from the data set's archive.")
    return [np.array(column) for column in zip(*rows, strict=True)]


def look_up(ids: np.ndarray, keys: np.ndarray, path: Path) -> np.ndarray:
    """The position of each of `ids` among `keys`, which were read from `path`."""
    if not (listed := np.isin(ids, keys)).all():
        raise InputError(
            f"{path} has no entry for id {ids[~listed][0]}. Restore it from the data set's archive."
        )
    order = np.argsort(keys)
    return order[np.searchsorted(keys, ids, sorter=order)]


def forward_slashes(paths: np.ndarray) -> np.ndarray:
    return np.strings.replace(paths, "\\", "/") if np.strings.find(paths, "\\").max() >= 0 else paths
