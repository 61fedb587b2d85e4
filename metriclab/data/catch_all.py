"""Labels that stand for "anything else", and so are no class."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from metriclab.data.samples import Samples, factorize
from metriclab.errors import unknown
from metriclab.messages import keyword

_NAMES = {
    *("unknown", "unk", "unidentified", "unlabeled", "unlabelled", "no label", "unassigned", "unsorted"),
    *("uncategorized", "uncategorised", "unclassified", "other", "others", "misc", "miscellaneous"),
    *("none", "null", "nan", "n/a", "#n/a", "junk", "distractor", "distractors", "-1", "-1.0", "?", "-"),
}
_BEGINNING = re.compile(r"(unknown|unidentified|unlabell?ed|other|not? (identified|labell?ed|known))\b\D*")


def catch_all_labels(samples: Samples) -> list[str]:
    """The labels of `samples` that are named like "unknown", or that dwarf the others in size."""
    names, classes = factorize(samples.labels)
    sizes = np.bincount(classes)
    found = np.zeros(len(names), bool)
    for number, (name, large) in enumerate(zip(names.tolist(), sizes > 2 * np.median(sizes), strict=True)):
        word = keyword(name)
        words = {word, word.rpartition("/")[2]}  # as in shoes/other
        found[number] = words & _NAMES or (large and any(map(_BEGINNING.fullmatch, words)))
    rest = np.flatnonzero(~found)
    if samples.benchmark or len(rest) < 2:  # beside a single class, "other" is the second
        return []
    if len(rest) >= 10:
        largest = rest[np.argsort(-sizes[rest])[:4]]
        least = max(len(samples) / 10, 5 * np.median(sizes))
        for count in (1, 2, 3):
            if sizes[largest[count - 1]] >= max(least, 3 * sizes[largest[count]]):
                found[largest[:count]] = True
    return names[found].tolist()


def catch_all_note(samples: Samples, labels: Sequence[str]) -> list[str]:
    """A line that names the catch-all `labels` of `samples` and the ways to treat them, if there are any."""
    named = ", ".join(f"{label!r} ({(samples.labels == label).mean():.0%} of the rows)" for label in labels)
    listed = json.dumps(list(labels), ensure_ascii=False, separators=(",", ":"))
    line = (
        f"Taken as a catch-all, and so never held out or scored: {named}. 'data.set_aside={listed}' leaves "
        "it out of training too, and data.detect_catch_all=false treats it as a class."
    )
    return [line] if labels else []


def set_aside(samples: Samples, labels: Sequence[str | int]) -> Samples:
    """`samples` without the rows that have one of `labels`, and with a note that says so."""
    if not (names := [str(label) for label in labels]):
        return samples
    known = set(samples.labels.tolist())
    for name in names:
        if name not in known:
            raise unknown("label in data.set_aside", name, sorted(known))
    rows = np.isin(samples.labels, names)
    note = f"Set aside {rows.sum():,} rows labelled {', '.join(map(repr, names))}."
    return replace(samples.take(~rows), notes=(*samples.notes, note))
