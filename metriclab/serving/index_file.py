"""An index as it was when its file was opened. docs/index-file.md describes the file."""

import json
import os
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from metriclab.errors import InputError
from metriclab.outputs import Kind
from metriclab.runs.archive import Archive, Damaged
from metriclab.runs.stored import StoredModel
from metriclab.serving.codes import Codec
from metriclab.serving.embeddings import HeldOut
from metriclab.serving.entries import NAME, Entries, Entry, entry_of
from metriclab.serving.model import Model
from metriclab.serving.neighbours import FlatIndex, IVFIndex, Neighbours, exact_search
from metriclab.serving.thresholds import Calibration

FORMAT, KEY = 2, "metriclab.index"
INDEX = Kind("a metriclab index", rb'"metriclab\.index":"')
TRIALS = ("strangers", "test", "own", "known")
_adapter = cache(TypeAdapter)


@dataclass(frozen=True)
class Header:
    """Format 1 ends with `columns`."""

    format: int
    root: str
    root_from_index: str
    mounts: list[str]
    probes: int
    recall: float | None
    calibrated_on: str
    held_out_labels: dict[str, list[str]]
    columns: dict[str, Any] = field(default_factory=dict)  # and all other settings for reading data
    model: str = ""  # its fingerprint
    precision: str = "float32"
    codes: str = "float32"
    costs: list[str] = field(default_factory=list)  # of int8 and of the codes, in words
    known_from: str = ""
    confidence: tuple[float, float] | None = None


class IndexFile:
    """Its rows are those of the `gallery`, less the `deleted` ones, and then the `added` ones."""

    def __init__(self, path: Path) -> None:
        self.path, self.archive = path, Archive(path, KEY, FORMAT)
        try:
            self.header: Header = _adapter(Header).validate_python(self.archive.header)
            self.stored, self.entries = StoredModel.inside(self.archive), Entries(self.archive)
            self._unpack()
            self._replay()
        except InputError:
            raise
        except (LookupError, TypeError, ValueError):
            raise Damaged(path, "its parts do not fit each other") from None
        self._release_once = cache(self.archive.release)
        self.threshold = lru_cache(16)(self.calibration.threshold)

    def __len__(self) -> int:
        return len(self.gallery) - len(self.deleted) + len(self.added)

    @cached_property
    def root(self) -> Path | None:
        """The photos' folder: where it was or, if it moved along with the index, where it is now."""
        if not self.header.root:
            return None
        old, beside = (
            Path(self.header.root),
            (self.path.resolve().parent / self.header.root_from_index).resolve(),
        )
        return beside if not old.exists() and beside.exists() else old

    @property
    def identity(self) -> tuple[str, str]:
        """What vectors must share to be compared."""
        return self.stored.fingerprint, self.header.precision

    def model(self, device: str, precision: str | int | None) -> Model:
        precision, columns = precision or self.header.precision, self.header.columns
        return Model(self.stored, self.held_out.get, device, precision, lambda: columns)

    def entry(self, row: int) -> Entry:
        return self.entries[row] if row < self._first_added else self.added[row - self._first_added]

    def path_of(self, entry: Entry) -> str:
        if entry.origin == NAME or not self.root:
            return entry.path
        return os.path.join(self.root, entry.path.replace("/", os.sep))  # noqa: PTH118 (for speed)

    def rows(self) -> np.ndarray:
        return np.delete(np.arange(self._first_added + len(self.added)), self.deleted)

    def codes(self) -> np.ndarray:
        """Of each of `rows`."""
        if not self.archive.records:
            return self.gallery.codes
        return np.concatenate([np.delete(self.gallery.codes, self.deleted, 0), self._added.codes])

    def search(self, queries: np.ndarray, k: int, exact: bool = False) -> Neighbours:
        """`queries` are as the codec gives them."""
        self._release_once()  # so that a lone search never holds the model's pages and the vectors' together
        if not self.archive.records:
            return self.gallery.search(queries, k, exact)
        k, most = min(k, len(self)), k + len(self.deleted)
        width = min(2 * k, most)
        while True:
            scores, rows = self.gallery.search(queries, width, exact)
            alive = ~np.isin(rows, self.deleted)
            if width == most or (alive.sum(axis=1) >= k).all():
                break
            width = min(4 * width, most)
        more = exact_search(queries, self._added.vectors, k)
        scores = np.hstack([np.where(alive, scores, -np.inf), more[0]])
        best = (-scores).argsort(axis=1, kind="stable")[:, :k]
        rows = np.hstack([rows, more[1] + self._first_added])
        return np.take_along_axis(scores, best, 1), np.take_along_axis(rows, best, 1)

    def record(self, paths: set[str], entries: list[Entry], codes: np.ndarray) -> bytes:
        """What to append, to drop the entries with these `paths` and then add others."""
        text = json.dumps([sorted(paths), self.entries.rows_of(paths), entries])
        return text.encode() + b"\n" + codes.tobytes()

    def stored_paths(self, paths: set[str]) -> list[str]:
        """The path of each entry that has one of these."""
        rows = np.setdiff1d(self.entries.rows_of(paths), self.deleted).astype(int).tolist()
        return [entry.path for entry in (*map(self.entry, rows), *self.added) if entry.path in paths]

    def _unpack(self) -> None:
        archive, header, get = self.archive, self.header, self.archive.get
        width = self.stored.card.dim or self.stored.card.width
        projection = get("projection", "float32", 2) if "projection" in archive else None
        self.codec = codec = Codec(header.codes, width if projection is None else len(projection), projection)
        self.gallery: FlatIndex | IVFIndex
        if "cells.lists" in archive:
            arrays = get("cells.starts", "int64"), get("cells.centres", "float32", 2)
            lists, verify = get("cells.lists", verified=False), partial(archive.verify, "cells.lists")
            self.gallery = IVFIndex(codec, lists, *arrays, header.probes, header.recall or 0, verify)
        else:  # an approximate index of format 1 is searched exactly too, until it is upgraded
            self.gallery = FlatIndex(
                codec, get("vectors", codec.dtype, 2, False), partial(archive.verify, "vectors")
            )
            if self.gallery.stored[0].nbytes != codec.size:
                raise ValueError
        trials = {name: _trial(archive, f"calibration.{name}") for name in TRIALS}
        self.calibration = Calibration(
            header.calibrated_on, header.known_from, **trials, confidence=header.confidence
        )
        self.held_out = {
            part: HeldOut(get(f"held_out.{part}", "float32", 2), np.array(labels))
            for part, labels in header.held_out_labels.items()
        }
        if not (
            0 < len(self.gallery) == len(self.entries)
            and (projection is None or projection.shape[1] == width + 1)
            and all(part.vectors.shape == (len(part.labels), width) for part in self.held_out.values())
        ):
            raise ValueError

    def _replay(self) -> None:
        added: dict[str, list[tuple[Entry, np.ndarray]]] = {}
        self.dropped: set[str] = set()  # paths that were removed or replaced since the file was written
        deleted, codec = set(), self.codec
        for record in self.archive.records:
            text, _, content = record.partition(b"\n")
            paths, rows, entries = json.loads(text)
            deleted.update(rows)
            self.dropped.update(paths)
            for path in paths:
                added.pop(path, None)
            for entry, code in zip(
                entries, np.frombuffer(content, np.uint8).reshape(-1, codec.size), strict=True
            ):
                added.setdefault(entry[0], []).append((entry_of(*entry), code))
        pairs = [pair for each in added.values() for pair in each]
        self.added, self._first_added = [entry for entry, _ in pairs], len(self.gallery)
        codes = np.array([code for _, code in pairs], np.uint8).reshape(-1, codec.size)
        self._added, self.deleted = (
            FlatIndex(codec, codes.view(codec.dtype)),
            np.array(sorted(deleted), np.int64),
        )
        if not (len(self) and ((self.deleted >= 0) & (self.deleted < len(self.gallery))).all()):
            raise ValueError


def _trial(archive: Archive, name: str) -> np.ndarray:
    if archive.header["format"] > 1:
        return archive.get(name, "float32", 2).reshape(-1, 3)
    best = archive.get(name, "float32") if name in archive else np.empty(0)
    return np.column_stack([best, np.arange(len(best)), np.zeros(len(best))])
