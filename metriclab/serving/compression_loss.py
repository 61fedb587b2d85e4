"""What a cheaper form of the embeddings loses."""

import numpy as np

from metriclab.serving.neighbours import NEIGHBOURS, neighbours_within


def describe_cost(
    name: str, whole: np.ndarray, queries: np.ndarray, gallery: np.ndarray, labels: np.ndarray, source: str
) -> str:
    """Some photos search each other: as `whole` vectors, and then as the cheaper `queries` and `gallery`."""
    if len(whole) < 2:
        return f"The cost of {name} cannot be measured on one photo."
    classes = np.unique(labels, return_inverse=True)[1]
    relevant = np.where(labels == "", 0, np.bincount(classes)[classes] - 1)
    count = min(NEIGHBOURS, len(whole) - 1)
    before, after = (
        neighbours_within(*sides, max(count, relevant.max()))
        for sides in [(whole, whole), (queries, gallery)]
    )
    same = (before[:, :count, None] == after[:, None, :count]).any(axis=2).mean()
    text = f"With {name}, on {len(whole):,} {source}, {same:.1%} of the {count} nearest stay the same"
    if not relevant.any():
        return f"{text}."
    was, now = (_map_at_r(classes[rows] == classes[:, None], relevant) for rows in (before, after))
    return f"{text}, and MAP@R goes from {100 * was:.1f} to {100 * now:.1f}."


def _map_at_r(right: np.ndarray, relevant: np.ndarray) -> float:
    from metriclab.evaluation.metrics import Hits, map_at_r

    owner, place = np.nonzero(right[relevant > 0])
    return float(map_at_r(Hits(relevant[relevant > 0], owner, place + 1)).mean())
