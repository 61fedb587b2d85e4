"""Reading the infogain loss's matrix from a user's file."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from metriclab.errors import InputError


def read_infogain_matrix(path: Path, classes: int) -> Tensor:
    """A `classes` × `classes` matrix from a .npy file, or from UTF-8 text with one row a line."""
    try:
        if path.suffix.lower() == ".npy":
            values = np.load(path.expanduser()).astype(np.float32)
        else:
            text = path.expanduser().read_text(encoding="utf-8-sig")
            delimiter = next((mark for mark in ";," if mark in text), None)
            lines = [row for line in text.splitlines() if (row := line.rstrip(",; \t"))]
            if not lines:
                raise ValueError("it is empty.")
            values = np.loadtxt(lines, np.float32, delimiter=delimiter, quotechar='"', ndmin=2)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"Cannot read the infogain matrix {path}: {error}\n"
            "Give a .npy file, or UTF-8 text with one row of numbers a line, decimal points and no header."
        ) from error
    if values.shape != (classes, classes):
        raise InputError(
            f"The infogain matrix {path} has the shape {values.shape}, but there are {classes} classes. "
            "Give it one row and one column for each training class."
        )
    if not (np.isfinite(values).all() and values.min() >= 0):
        raise InputError(f"The infogain matrix {path} must hold only finite numbers of at least 0.")
    return torch.from_numpy(values)
