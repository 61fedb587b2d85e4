"""Changes to an index that need no source: adding, removing, and calibrating on the user's queries."""

import hashlib
import os
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from metriclab.errors import InputError
from metriclab.paths import is_npz
from metriclab.serving.embeddings import Embeddings, HeldOut
from metriclab.serving.entries import FILE, NAME, Entry, path_under
from metriclab.serving.index_file import IndexFile
from metriclab.serving.model import Model
from metriclab.serving.photos import Photo
from metriclab.serving.thresholds import MIN_IMPOSTORS
from metriclab.serving.writing import append

_MOST_QUERIES = 5000  # that an index keeps to calibrate on


def add(
    file: IndexFile, model: Model, photos: list[Photo], vectors: np.ndarray, labels: Any, paths: Any
) -> list[str]:
    labels = [photo.label for photo in photos] if labels is None else _texts(labels, "labels", len(photos))
    names = [None] * len(photos) if paths is None else _texts(paths, "paths")
    if not len(photos) == len(labels) == len(names):
        raise InputError(
            f"There are {len(labels):,} labels and {len(names):,} paths for {len(photos):,} photos."
        )
    entries = []
    for photo, vector, label, name in zip(photos, vectors, labels, names, strict=True):
        if name is None and not photo.is_file:
            name = photo.name if photo.named else f"added/{hashlib.sha256(vector).hexdigest()[:16]}"
        if name is None or os.path.isabs(name):  # noqa: PTH117
            entries.append(Entry(path_under(file.root, name or photo.name), label, photo.box, origin=FILE))
        else:
            entries.append(Entry(name, label, photo.box, origin=NAME))
    if rows := list({(entry.path, entry.box): row for row, entry in enumerate(entries)}.values()):
        append(file, model, {entry.path for entry in entries}, [entries[row] for row in rows], vectors[rows])
    return list(map(file.path_of, entries))


def remove(file: IndexFile, model: Model, paths: Any) -> None:
    spellings = {path: (path, path_under(file.root, path)) for path in _texts(paths, "paths")}
    held = file.stored_paths({each for both in spellings.values() for each in both})
    there, dropped = set(held), set()
    for path, both in spellings.items():
        if not there.intersection(both):
            raise InputError(f"{file.path} holds no photo {path}, so nothing was removed.")
        dropped.add(both[0] if both[0] in there else both[1])
    if sum(path in dropped for path in held) == len(file):
        raise InputError(f"That would leave {file.path} empty. Add a photo first, or delete the file.")
    if dropped:
        append(file, model, dropped, [], np.empty((0, model.dim), np.float32))


def embed_labelled(model: Model, queries: Any) -> HeldOut:
    if not isinstance(queries, Embeddings):
        queries = model.embeddings_in(queries) if is_npz(queries) else model.embed_collection(queries)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(queries.labels != ""))[:_MOST_QUERIES]
    return HeldOut(model.require_own(queries)[rows], queries.labels[rows])


def require_enough(labels: Iterable[str], queries: HeldOut) -> None:
    if len(queries.labels) < MIN_IMPOSTORS:
        raise InputError(
            f"Calibration needs {MIN_IMPOSTORS} or more labelled queries, and there are "
            f"{len(queries.labels)}. Put them in class folders, or list them in a CSV."
        )
    if (known := set(labels)).isdisjoint(queries.labels.tolist()):
        raise InputError(
            f"No query's label, such as {queries.labels.item(0)!r}, is one of the index's, such as "
            f"{max(known)!r}. Label them alike."
        )


def _texts(given: Any, name: str, repeats: int = 1) -> list[str]:
    given = given.tolist() if hasattr(given, "tolist") else given
    values = (
        list(given)
        if isinstance(given, Iterable) and not isinstance(given, str | bytes)
        else [given] * repeats
    )
    for value in values:
        if not isinstance(value, str | os.PathLike | Integral):
            raise InputError(f"The {name} must be text or whole numbers, not {value!r:.40}.")
    return list(map(str, values))
