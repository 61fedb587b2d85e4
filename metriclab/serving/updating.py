"""Make an index, or bring one up to date."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from metriclab.data.samples import Samples
from metriclab.errors import InputError
from metriclab.outputs import output_file
from metriclab.ranges import require_count
from metriclab.serving.calibration import calibrate
from metriclab.serving.embeddings import Embeddings, is_npz
from metriclab.serving.entries import Entries, Entry
from metriclab.serving.index_file import INDEX, IndexFile, write_index
from metriclab.serving.model import Model
from metriclab.serving.partition import EXACT_UP_TO, partition
from metriclab.serving.source import Contents, synchronise

_FREELY_DROPPED = 20  # more, if they are over half of the index, look like a mistake


@dataclass(frozen=True)
class Changes:
    added: int
    changed: int  # in their pixels or their label
    removed: int
    unchanged: int
    embedded: int  # a photo that was only renamed, moved or copied is not embedded again
    skipped: tuple[str, ...]  # each photo that cannot be used, and why
    unreachable: tuple[str, ...]  # kept as they were, since their drive is away or they could not be read


def update_index(
    model: Model,
    images: str | Path | Samples | Embeddings,
    path: str | Path,
    *,
    rebuild: bool = False,
    prune: bool = False,
    exact_up_to: int = EXACT_UP_TO,
) -> Changes:
    """Make the index at `path` hold exactly `images`. Whatever happens, it is the old one or the new one.

    Args:
        images: A folder or CSV of photos, what `model.read` gave, or the model's `Embeddings` or their file.
        rebuild: Start afresh, even if the index at `path` is damaged or another model's.
        prune: Drop photos even if they are only out of reach, or are most of the index.
        exact_up_to: A gallery of more photos is searched approximately.
    """
    require_count("exact_up_to", exact_up_to, 0)
    path = output_file(path, INDEX)
    with _sole_writer(path):
        stored = None if rebuild else _open_for(model, path)
        old = Contents([], np.empty((0, model.dim), np.float32))
        if stored:
            old = Contents(list(stored.entries), stored.cells.vectors, mounts=tuple(stored.mounts))
        new, root = _contents(model, images, old, prune)
        if not prune:
            _refuse_great_loss(old, new, path)
        cells, order = partition(new.vectors, exact_up_to, stored.cells if stored else None)
        entries = [new.entries[row] for row in order.tolist()]
        labels = np.array([entry.label for entry in entries])
        calibration = calibrate(cells, labels, model.held_out("val"), model.held_out("test"))
        write_index(path, model, cells, Entries.of(entries), calibration, root, list(new.mounts))
    return _changes(old, new)


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    try:
        held = FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=1)
    except Timeout:
        raise InputError(f"Another process is updating {path}. Try again when it has finished.") from None
    with held:  # the system drops the lock if its holder dies
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.partial"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        yield


def _open_for(model: Model, path: Path) -> IndexFile | None:
    if not path.exists() or not path.stat().st_size:
        return None
    stored = IndexFile(path)
    stored.verify()
    if stored.model("cpu", 32).fingerprint != model.fingerprint:
        raise InputError(
            f"{path} holds vectors from another model, which cannot be compared with this one's. "
            "Choose another output, or embed everything again with --rebuild."
        )
    return stored


def _contents(
    model: Model, images: str | Path | Samples | Embeddings, old: Contents, prune: bool
) -> tuple[Contents, Path | None]:
    if not isinstance(images, Samples | Embeddings):
        images = model.embeddings_in(images) if is_npz(images) else model.read(images)
    if isinstance(images, Samples):
        if images.vectors is None:
            return synchronise(model, images, old, prune), images.root
        images = model.embed_collection(images)
    entries = list(map(Entry, images.paths.tolist(), images.labels.tolist()))
    return Contents(entries, model.require_own(images)), None


def _refuse_great_loss(old: Contents, new: Contents, path: Path) -> None:
    paths, digests = {entry.path for entry in new.entries}, {entry.digest for entry in new.entries} - {""}
    lost = sum(entry.path not in paths and entry.digest not in digests for entry in old.entries)
    if lost > max(_FREELY_DROPPED, len(old.entries) / 2):
        raise InputError(
            f"{lost:,} of the {len(old.entries):,} photos in {path} are not in the source, so it was left "
            "as it is. Check the path and the drives, or drop them with --prune."
        )


def _changes(old: Contents, new: Contents) -> Changes:
    before = {(entry.path, entry.box): row for row, entry in enumerate(old.entries)}
    pairs = [(row, before.get((entry.path, entry.box))) for row, entry in enumerate(new.entries)]
    stayed = [(row, was) for row, was in pairs if was is not None]
    unchanged = sum(
        new.entries[row].label == old.entries[was].label
        and new.vectors[row].tobytes() == old.vectors[was].tobytes()
        for row, was in stayed
    )
    removed = len(before) - len({was for _, was in stayed})
    added, changed = len(pairs) - len(stayed), len(stayed) - unchanged
    return Changes(added, changed, removed, unchanged, new.embedded, new.skipped, new.unreachable)
