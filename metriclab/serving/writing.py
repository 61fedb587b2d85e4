"""Writes an index's file, whole or by appending to it. One process writes at a time."""

import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from metriclab.errors import InputError
from metriclab.runs.archive import as_array, write_archive
from metriclab.serving.calibration import calibrate
from metriclab.serving.codes import Codec
from metriclab.serving.embeddings import HeldOut
from metriclab.serving.entries import Entries, Entry
from metriclab.serving.index_file import FORMAT, KEY, TRIALS, Header, IndexFile
from metriclab.serving.ivf import EXACT_UP_TO, build_gallery
from metriclab.serving.model import Model
from metriclab.serving.neighbours import FlatIndex, IVFIndex

_MOST_APPENDED = 10_000  # photos added or removed, or a tenth of the index, before it is written anew


@dataclass(frozen=True, eq=False)
class Contents:
    """All that an index holds beside its model."""

    codec: Codec
    entries: list[Entry]
    codes: np.ndarray
    root: Path | None = None
    mounts: tuple[str, ...] = ()  # the folders above the photos where a drive is mounted
    removed: frozenset[str] = frozenset()  # paths that stay out, although the source may list them
    queries: HeldOut | None = None  # the user's own, to calibrate on
    columns: dict[str, Any] = field(default_factory=dict)
    costs: tuple[str, ...] = ()

    @classmethod
    def of(cls, file: IndexFile) -> Self:
        file.archive.verify_all()
        every, header = [*file.entries.read_all(), *file.added], file.header
        entries = [every[row] for row in file.rows().tolist()]
        earlier = json.loads(file.archive.get("removed").tobytes()) if "removed" in file.archive else []
        removed = frozenset({*earlier, *file.dropped} - {entry.path for entry in entries})
        rest = (
            tuple(header.mounts),
            removed,
            file.held_out.get("queries"),
            header.columns,
            tuple(header.costs),
        )
        return cls(file.codec, entries, file.codes(), file.root, *rest)


@contextmanager
def write_lock(path: Path, timeout: float = 1) -> Iterator[None]:
    """Keep other processes from writing the index at `path`, waiting up to `timeout` seconds for them."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout, poll_interval=0.01)
    except Timeout:
        raise InputError(f"Another process is updating {path}. Try again when it has finished.") from None
    with held:  # the system drops the lock if its holder dies
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.partial"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        yield


def append(file: IndexFile, model: Model, paths: set[str], entries: list[Entry], vectors: np.ndarray) -> None:
    """Drop the entries with `paths`, and add others. `file` must have been opened under the `write_lock`."""
    if file.header.format < FORMAT:
        rewrite(file, model, Contents.of(file))
        file = IndexFile(file.path)
    file.archive.append(file.record(paths, entries, file.codec.encode(vectors)))
    if len(file.dropped | paths) > min(len(file.gallery) // 10, _MOST_APPENDED):  # the threshold is outdated
        rewrite(file := IndexFile(file.path), model, Contents.of(file))


def rewrite(file: IndexFile, model: Model, contents: Contents) -> None:
    """Write `file` anew, to be searched as it was unless it has outgrown that."""
    was_exact = file.header.recall is None
    limit = 0 if not was_exact else len(contents.entries) if len(file.gallery) > EXACT_UP_TO else EXACT_UP_TO
    write_index(file.path, model, contents, limit, file)


def write_index(
    path: Path, model: Model, contents: Contents, exact_up_to: int, old: IndexFile | None
) -> None:
    arrays = {name: as_array(content) for name, content in model.stored.files().items()}
    if model.served and (model.precision == "int8" or not model.stored.card.own):
        arrays |= model.served.arrays(model.graph_precision)
    gallery, order = build_gallery(
        FlatIndex(contents.codec, contents.codes), exact_up_to, old.gallery if old else None
    )
    entries, root = [contents.entries[row] for row in order.tolist()], contents.root
    parts = {"val": model.held_out("val"), "test": model.held_out("test"), "queries": contents.queries}
    held_out = {part: photos for part, photos in parts.items() if photos}
    trained_on = (model.stored.card.trained_on or {}).get("classes", ())
    calibration = calibrate(gallery, [entry.label for entry in entries], held_out, trained_on)
    header = Header(
        FORMAT,
        str(root or ""),
        os.path.relpath(root, path.parent) if root and root.drive == path.drive else "",
        list(contents.mounts),
        gallery.probes if isinstance(gallery, IVFIndex) else 1,
        gallery.recall,
        calibration.source,
        {part: photos.labels.tolist() for part, photos in held_out.items()},
        contents.columns,
        model.fingerprint,
        model.graph_precision,
        contents.codec.codes,
        list(contents.costs),
        calibration.known_source,
        calibration.confidence,
    )
    if isinstance(gallery, IVFIndex):
        arrays |= {
            "cells.lists": gallery.lists,
            "cells.starts": gallery.starts,
            "cells.centres": gallery.centroids,
        }
    else:
        arrays["vectors"] = gallery.codes
    if contents.codec.projection is not None:
        arrays["projection"] = contents.codec.projection
    arrays |= Entries.arrays(entries) | {"removed": as_array(json.dumps(sorted(contents.removed)).encode())}
    arrays |= {f"calibration.{name}": getattr(calibration, name) for name in TRIALS}
    arrays |= {f"held_out.{part}": photos.vectors for part, photos in held_out.items()}
    write_archive(path, KEY, asdict(header), arrays)
