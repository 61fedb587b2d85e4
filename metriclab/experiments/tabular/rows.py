"""What the readers of CSV and .npz files share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from metriclab.errors import InputError
from metriclab.experiments.tabular.column_types import counts_rows, is_id_name, is_nearly_unique

# The forests compute in float32.
LARGEST = 1e38
NOT_FINITE = f"is not a finite number below {LARGEST}. Correct it, or delete the row."


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns, by name. In an .npz file the names are those of arrays."""

    targets: Sequence[str]
    features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    text: Sequence[str] = ()
    keep: Sequence[str] = ()


@dataclass(frozen=True)
class Rows:
    """A table as an estimator takes it: N × D numeric features, and their targets."""

    features: np.ndarray
    targets: np.ndarray
    positions: np.ndarray  # each row's line in a CSV, or its number in an .npz file

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, which: np.ndarray) -> "Rows":
        return Rows(self.features[which], self.targets[which], self.positions[which])


def is_row_id(path: Path, name: str, values: np.ndarray, notes: list[str]) -> bool:
    """Whether a numeric column only names the rows. In a sorted table it would give the target away."""
    is_timestamp = values.min() > 1e9
    if ((values % 1).any() and not is_timestamp) or np.isin(values, (0, 1)).all():
        return False
    if is_id_name(name) and is_nearly_unique(values):
        notes.append(f"Column '{name}' numbers the rows, and is left out. --keep '{name}' learns from it.")
        return True
    if is_id_name(name) or counts_rows(values):
        raise InputError(
            f"'{name}' in {path} looks like an id, which can give the target away. "
            f"Pass --ignore '{name}' if it is one, or --keep '{name}' to learn from it."
        )
    return False
