"""Embeddings that remember which model made them, and their .npz file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from metriclab.data.npz import read_npz, write_npz
from metriclab.errors import InputError
from metriclab.evaluation.arrays import as_matrix
from metriclab.outputs import Kind, output_file

EMBEDDINGS = Kind("a file from `metriclab embed`", rb"\Aembeddings labels paths model\b", (".npz",))


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Embeddings of photos that the model was not trained on."""

    vectors: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Embeddings:
    """Embeddings with their labels and paths, which remember the model that made them.

    Args:
        vectors: N × D, with rows of length 1. They are kept as float32.
        labels: N labels, with "" for none. They are kept as text.
        paths: N paths or names.
        model: The `Model.fingerprint` of the model that made them.
        groups: N names. Rows of one group never match each other when they are scored.
        splits: N names from the source's own split, such as "train", which `data=vectors` honours.
        skipped: Each broken photo that was left out, and why.
        source: The file or folder that was embedded, which `save` never replaces.
        cameras: N names. Rows of one label and camera never match each other when they are scored.

    Raises:
        InputError: A row is not of length 1, or there is not one label and one path for each.

    Examples:
        >>> from metriclab.serving import Embeddings
        >>> found = Embeddings([[1, 0], [0.6, 0.8]], [7, 9], ["a.jpg", "b.jpg"], model="mine")
        >>> found.vectors.shape, found.labels.tolist()
        ((2, 2), ['7', '9'])
    """

    vectors: np.ndarray
    labels: np.ndarray
    paths: np.ndarray
    model: str
    groups: np.ndarray | None = None
    splits: np.ndarray | None = None
    skipped: tuple[str, ...] = ()
    source: Path | None = None
    cameras: np.ndarray | None = None

    def __post_init__(self) -> None:
        vectors = np.ascontiguousarray(as_matrix(self.vectors, "embeddings"), np.float32)
        if (wrong := abs(np.vecdot(vectors, vectors) - 1) > 1e-4).any():
            raise InputError(f"Row {wrong.argmax()} of the embeddings is not of length 1, as a model's are.")
        object.__setattr__(self, "vectors", vectors)
        for name in ("labels", "paths"):
            object.__setattr__(self, name, column := np.asarray(getattr(self, name), str))
            if column.shape != vectors.shape[:1]:
                raise InputError(f"There are {column.size:,} {name} for {len(vectors):,} embeddings.")

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read what `save` or `metriclab embed` wrote.

        Args:
            path: The .npz file.

        Returns:
            The embeddings in it.

        Raises:
            InputError: The file is missing or damaged, or does not say which model made it.
        """
        arrays = read_npz(path, ("embeddings", "labels", "paths"), ("model", "groups", "splits", "cameras"))
        if "model" not in arrays:
            raise InputError(f"{path} does not say which model made it. Write it with `metriclab embed`.")
        columns: dict[str, Any] = arrays | {"model": str(arrays["model"])}
        return cls(columns.pop("embeddings"), **columns)

    def save(self, path: str | Path) -> None:
        """Write an .npz file, which `metriclab evaluate`, `index` and `search` read.

        Args:
            path: A name that ends in .npz. A file there is replaced only if it holds such embeddings.

        Raises:
            InputError: The name is wrong, or writing would replace the source or another kind of file.
        """
        names = ("labels", "paths", "model", "groups", "splits", "cameras")
        texts = {name: getattr(self, name) for name in names}
        write_npz(output_file(path, EMBEDDINGS, [self.source]), self.vectors, **texts)
