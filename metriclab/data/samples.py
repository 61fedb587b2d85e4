"""The table of samples that every reader gives."""

import io
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from metriclab.cache.files import read_cached
from metriclab.data.decoding import Box, open_image
from metriclab.data.file_changes import digest_of, stat_signature
from metriclab.messages import keyword

SPLITS = ("train", "val", "test", "query", "gallery")
_SPELLINGS = {"training": "train", "testing": "test", "queries": "query"} | {name: name for name in SPLITS}
_SPELLINGS |= dict.fromkeys(("valid", "validation", "dev"), "val")


@dataclass(frozen=True)
class Benchmark:
    """A public data set's name, and the official size of each part as (split, images, classes)."""

    name: str
    counts: tuple[tuple[str, int, int], ...]
    ks: tuple[int, ...] = ()  # the K of each Recall@K, if not the evaluator's own


@dataclass(frozen=True, eq=False)
class Samples:
    """One row for each image or vector. Every array has one entry a row; those of text are Unicode arrays."""

    paths: np.ndarray  # relative to `root`, with forward slashes
    labels: np.ndarray  # as typed
    root: Path
    boxes: np.ndarray | None = None  # N×4: x0, y0, x1, y1 in the upright photo; NaN for the whole of it
    groups: np.ndarray | None = None  # rows of one group never match each other; "" is a group of one
    places: np.ndarray | None = None  # such as "line 7", if any group is blank: what a split calls it
    splits: np.ndarray | None = None  # the source's own assignment, from `SPLITS`
    vectors: np.ndarray | None = None  # N×D, in place of images
    digests: np.ndarray | None = None  # of each file's bytes, whatever the box; set by the check
    copies: np.ndarray | None = None  # a large photo's cropped and reduced copy, or ""; set by the check
    originals: np.ndarray | None = None  # a number shared by all copies of one picture; set by the check
    benchmark: Benchmark | None = None
    notes: tuple[str, ...] = ()  # what the reader passed over
    cameras: np.ndarray | None = None  # rows of one label and camera never match each other; "" is unknown

    def __post_init__(self) -> None:
        for name, column in self._columns().items():
            if len(column) != len(self):
                raise ValueError(f"There are {len(column)} {name} for {len(self)} paths.")

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: np.ndarray | list[int] | slice) -> "Samples":
        """The rows at these indices, or under this mask."""
        return replace(self, **{name: column[rows] for name, column in self._columns().items()})

    def box(self, row: int) -> Box | None:
        if self.boxes is None or np.isnan(self.boxes[row, 0]):
            return None
        return tuple(self.boxes[row].tolist())

    def image(self, row: int) -> Image.Image:
        """A row's picture: decoded, upright RGB, cropped to its box."""
        return self._copy(row) or open_image(self.root / self.paths[row], self.box(row))

    def image_and_digest(self, row: int) -> tuple[Image.Image, str]:
        """A row's picture, and the digest of the bytes that it came from: "" if they changed meanwhile."""
        if self.digests is not None and (copy := self._copy(row)):
            return copy, self.digests[row]
        path = self.root / self.paths[row]
        signature, image = stat_signature(path), open_image(path, self.box(row))
        with suppress(OSError):
            digest = digest_of(path)
            if stat_signature(path) == signature:
                return image, digest
        return image, ""

    def _copy(self, row: int) -> Image.Image | None:
        """The reduced copy, if it is whole. Every transform makes the same pixels of it as of the photo."""
        if self.copies is not None and self.copies[row] and (raw := read_cached(Path(self.copies[row]))):
            return Image.open(io.BytesIO(raw), formats=["PPM"])
        return None

    def _columns(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def split_name(typed: str) -> str:
    """The one of `SPLITS` that a person means by `typed`, or ""."""
    return _SPELLINGS.get(keyword(typed), "")


def split_names(typed: np.ndarray) -> np.ndarray:
    """`split_name` of each entry."""
    values = typed.tolist()
    names = {value: split_name(value) for value in set(values)}
    return np.array([names[value] for value in values])


def encode(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values, and each entry's index among them: `np.unique`, but quicker on text."""
    entries = values.tolist()
    codes = {value: code for code, value in enumerate(sorted(set(entries)))}
    return np.array(list(codes)), np.fromiter(map(codes.__getitem__, entries), np.int64, len(entries))


def sample_of(labels: np.ndarray, count: int | None, per_turn: int = 4) -> np.ndarray:
    """`count` rows, or all, in order. Classes take turns to give a few, which show how a class varies.

    The rows depend on no seed, so that runs share cached features. A larger sample holds each smaller one.
    """
    random = np.random.default_rng(0)
    rows = np.lexsort((random.random(len(labels)), random.permutation(labels.max() + 1)[labels]))
    _, firsts, classes = np.unique(labels[rows], return_index=True, return_inverse=True)
    turns = (np.arange(len(rows)) - firsts[classes]) // per_turn
    return np.sort(rows[np.argsort(turns, kind="stable")[:count]])
