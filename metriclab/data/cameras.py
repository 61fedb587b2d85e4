"""What re-identification adds to labels: cameras, junk and distractors."""

from typing import Any

import numpy as np

# Where there are cameras, these labels need no declaring.
JUNK = ("-1", "-1.0", "junk")
DISTRACTORS = ("distractor", "distractors")

_MANY_LABELS = 4


def camera_name(camera: Any) -> str:
    """One name for 3, 3.0 and "3", since a column with blanks is often saved as floats."""
    return str(camera).removesuffix(".0")


def wide_groups_note(labels: np.ndarray, groups: np.ndarray) -> list[str]:
    """A line that names groups which look like cameras, if most rows are in such. Both arrays hold codes."""
    width = np.int64(labels.max()) + 1
    spans = np.bincount(np.unique(groups * width + labels) // width)
    wide = spans >= _MANY_LABELS
    if wide[groups].mean() <= 0.5:
        return []
    return [
        f"The groups span many labels ({wide.sum():,} with up to {spans.max():,} each). A query never meets "
        "the wrong answers in its group either, which raises the scores. If they are cameras, give them as "
        "cameras, not as groups."
    ]
