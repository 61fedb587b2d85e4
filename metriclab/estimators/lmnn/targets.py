"""Target neighbours: each row's nearest rows of its own class."""

import numpy as np

from metriclab.compiling import compiled
from metriclab.estimators.workers import Workers, blocks

TILE_ROWS, TILE_COLUMNS = 256, 1024
# Distances this close count as tied, so that rounding (the data's unit, say) does not pick the winner.
TIE = 1e-9


def find_targets(points: np.ndarray, class_ends: np.ndarray, k: int, workers: Workers) -> np.ndarray:
    """N × k row numbers, nearest first, with ties to the lower row, and −1 where the class runs out.

    Rows are sorted by class, and `class_ends[i]` is one past the last row of row i's class. Columns that
    even the largest class cannot fill are left off.
    """
    ends = np.unique(class_ends).tolist()
    classes = [slice(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]
    k = min(k, max(members.stop - members.start for members in classes) - 1)
    targets = np.full((len(points), k), -1, np.int32)

    def fill(members: slice, rows: slice) -> None:
        nearest = np.full(targets[rows].shape, np.inf)
        # Measuring from within the class keeps |a|² + |b|² − 2ab from cancelling.
        origin = points[members.start]
        anchors = points[rows] - origin
        anchor_norms = np.einsum("ij,ij->i", anchors, anchors)
        for columns in blocks(members.stop, TILE_COLUMNS, members.start):
            others = points[columns] - origin
            norms = np.einsum("ij,ij->i", others, others)
            _keep_nearest(
                anchors @ others.T, anchor_norms, norms, rows.start, columns.start, nearest, targets[rows]
            )

    tasks = [
        (members, rows) for members in classes for rows in blocks(members.stop, TILE_ROWS, members.start)
    ]
    workers.each(lambda task: fill(*task), tasks)
    return targets


@compiled()
def _keep_nearest(
    products: np.ndarray,
    row_norms: np.ndarray,
    column_norms: np.ndarray,
    first_row: int,
    first_column: int,
    nearest: np.ndarray,
    targets: np.ndarray,
) -> None:
    last = nearest.shape[1] - 1
    for i in range(products.shape[0]):
        for j in range(products.shape[1]):
            distance = row_norms[i] + column_norms[j] - 2 * products[i, j]
            if distance >= nearest[i, last] or first_row + i == first_column + j:
                continue
            with_tolerance = distance + TIE * abs(distance) + 1e-13 * row_norms[i]
            position = last + 1
            while position > 0 and with_tolerance < nearest[i, position - 1]:
                position -= 1
            for later in range(last, position, -1):
                nearest[i, later] = nearest[i, later - 1]
                targets[i, later] = targets[i, later - 1]
            if position <= last:
                nearest[i, position] = distance
                targets[i, position] = first_column + j
