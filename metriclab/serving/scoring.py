"""Which of a source's rows are scored, and what a model has seen of them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from metriclab.data.catch_all import catch_all_labels
from metriclab.data.check import check_samples
from metriclab.data.samples import Samples
from metriclab.messages import counted, some
from metriclab.runs.lineage import Lineage


def describe_classes(labels: np.ndarray) -> str:
    """The number of classes, and the first of their names."""
    names = sorted(set(labels.tolist()) - {""})
    return f"{counted(len(names), 'class')} ({some(names)})" if names else "no class"


def scored_parts(samples: Samples) -> list[Samples]:
    """The test rows of the source's own split, and any gallery that they search. Without a test, all rows."""
    if samples.splits is None or not (test := np.isin(samples.splits, ("test", "query"))).any():
        return [samples]
    gallery = samples.splits == "gallery"
    if not gallery.any() and len(set(samples.labels[test].tolist())) == test.sum():
        gallery = samples.splits == "train"  # as in training, since no test row has a match among the others
    return [samples.take(rows) for rows in (test, gallery) if rows.any()]


def concatenate(parts: list[Samples]) -> Samples:
    """Queries and any gallery as one table, so that copies are found across the two. `splits` parts them."""
    first, last = parts[0], parts[-1]

    def column(name: str, blank: np.ndarray) -> np.ndarray | None:
        columns = [getattr(part, name) for part in parts]
        if all(each is None for each in columns):
            return None
        filled = (blank.repeat(len(p), 0) if c is None else c for p, c in zip(parts, columns, strict=True))
        return np.concatenate(list(filled))

    apart = first.root != last.root and first.vectors is None
    paths = [[str(part.root / path) for path in part.paths] if apart else part.paths for part in parts]
    return Samples(
        np.concatenate(paths),
        np.concatenate([part.labels for part in parts]),
        Path(first.root.anchor) if apart else first.root,
        boxes=column("boxes", np.full((1, 4), np.nan)),
        groups=column("groups", np.array([""])),
        cameras=column("cameras", np.array([""])),
        splits=np.repeat(["query", "gallery"][: len(parts)], list(map(len, parts))),
        vectors=column("vectors", np.empty(0)),
        benchmark=first.benchmark if first.benchmark == last.benchmark else None,
    )


def without_catch_alls(samples: Samples, declared: list[str]) -> Samples:
    """Less the queries labelled like "unknown" and not `declared`. As in training, a gallery keeps them."""
    if not (labels := [label for label in catch_all_labels(samples) if label not in declared]):
        return replace(samples, notes=())
    note = (
        f"Not scored, as a catch-all: {', '.join(labels)}. data.detect_catch_all=false treats it as a class."
    )
    return replace(
        samples.take(~np.isin(samples.labels, labels) | (samples.splits == "gallery")), notes=(note,)
    )


def seen_note(lineage: Lineage, samples: Samples) -> list[str]:
    """A line that says which classes of `samples` the model was trained on, if there are any."""
    check = check_samples(samples, skip_broken=True)
    labels = check.samples.labels
    if not len(labels) or not (seen := lineage.seen_in(check.samples, check.pictures).classes).any():
        return []
    classes = describe_classes(labels[seen])
    if lineage.unseen_only is not None:
        return [f"The model does not record all that it was trained on, which may include {classes}."]
    return [f"The model was trained on {classes} of these, so the scores overstate new classes."]
