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
    """A data set as a table, with one row for each image or vector. Every reader returns one.

    Each array has N entries, and text is held in Unicode arrays. Only the first three arguments are required.
    The data check sets `digests`, `reduced_paths` and `originals`, so a reader leaves them out.

    Args:
        paths: Each image's path relative to `root`, with forward slashes.
        labels: Each row's class, as text.
        root: The folder that the paths start from.
        boxes: N × 4 crops as x0, y0, x1, y1, in pixels of the upright photo. NaN stands for all of it.
        groups: Rows of one group never match each other. "" is a group of one.
        places: If any group is blank, a distinct name for each row, such as "line 7", for the split to use.
        splits: The data's own split: "train", "val", "test", "query" or "gallery" for each row.
        vectors: N × D embeddings, in place of images.
        digests: A hash of each file's bytes, whatever its box.
        reduced_paths: The path of a large photo's cropped and reduced copy in the cache, or "".
        originals: A number that all duplicates of one picture have in common.
        benchmark: The name and official sizes of a public data set.
        notes: Lines for the user, such as what the reader skipped.
        cameras: Rows of one label and camera never match each other. "" is an unknown camera.

    Raises:
        ValueError: An array's length is not that of `paths`.

    Examples:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from metriclab.data.samples import Samples
        >>> samples = Samples(np.array(["a.jpg", "b.jpg"]), np.array(["cat", "dog"]), Path("photos"))
        >>> samples.take(samples.labels == "dog").paths.tolist()
        ['b.jpg']
    """

    paths: np.ndarray
    labels: np.ndarray
    root: Path
    boxes: np.ndarray | None = None
    groups: np.ndarray | None = None
    places: np.ndarray | None = None
    splits: np.ndarray | None = None
    vectors: np.ndarray | None = None
    digests: np.ndarray | None = None
    reduced_paths: np.ndarray | None = None
    originals: np.ndarray | None = None
    benchmark: Benchmark | None = None
    notes: tuple[str, ...] = ()
    cameras: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name, column in self._columns().items():
            if len(column) != len(self):
                raise ValueError(f"There are {len(column)} {name} for {len(self)} paths.")

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: np.ndarray | list[int] | slice) -> "Samples":
        """Select some rows.

        Args:
            rows: Their indices, a mask of N truth values, or a slice.

        Returns:
            A table of those rows, with the same root, benchmark and notes.
        """
        return replace(self, **{name: column[rows] for name, column in self._columns().items()})

    def box(self, row: int) -> Box | None:
        """The part of its photo that a row stands for.

        Args:
            row: The row's index.

        Returns:
            The corners (x0, y0, x1, y1) in pixels, or None for the whole photo.
        """
        if self.boxes is None or np.isnan(self.boxes[row, 0]):
            return None
        return tuple(self.boxes[row].tolist())

    def image(self, row: int) -> Image.Image:
        """Decode a row's picture. After the data check, a large photo may come in a reduced size.

        Args:
            row: The row's index.

        Returns:
            An upright RGB image, cropped to its box.

        Raises:
            InputError: The file is missing or broken, or the box lies outside it.
        """
        return self._copy(row) or open_image(self.root / self.paths[row], self.box(row))

    def image_and_digest(self, row: int) -> tuple[Image.Image, str]:
        """Decode a row's picture as `image` does, and hash its file.

        Args:
            row: The row's index.

        Returns:
            The image, and a hash of the bytes that it came from, which is "" if they changed meanwhile.
        """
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
        if (
            self.reduced_paths is not None
            and self.reduced_paths[row]
            and (raw := read_cached(Path(self.reduced_paths[row])))
        ):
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


def factorize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values, and each entry's index among them: `np.unique`, but quicker on text."""
    entries = values.tolist()
    codes = {value: code for code, value in enumerate(sorted(set(entries)))}
    return np.array(list(codes)), np.fromiter(map(codes.__getitem__, entries), np.int64, len(entries))


def balanced_subset(labels: np.ndarray, count: int | None, per_turn: int = 4) -> np.ndarray:
    """`count` rows, or all, in order. Classes take turns to give a few, which show how a class varies.

    The rows depend on no seed, so that runs share cached features. A larger sample holds each smaller one.
    """
    random = np.random.default_rng(0)
    rows = np.lexsort((random.random(len(labels)), random.permutation(labels.max() + 1)[labels]))
    _, firsts, classes = np.unique(labels[rows], return_index=True, return_inverse=True)
    turns = (np.arange(len(rows)) - firsts[classes]) // per_turn
    return np.sort(rows[np.argsort(turns, kind="stable")[:count]])


def protocol_of(queries: Samples, gallery: Samples | None = None) -> dict[str, Any]:
    """The evaluator's arguments that say which rows are positives for a query, and which are excluded."""
    sides = {"": queries} | ({} if gallery is None else {"gallery_": gallery})
    names = ("labels", "groups", "cameras")
    return {prefix + name: getattr(side, name) for prefix, side in sides.items() for name in names}
