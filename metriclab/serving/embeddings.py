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
    """Unit vectors, each with a label ("" for none) and a path. `model` is a `Model.fingerprint`."""

    vectors: np.ndarray
    labels: np.ndarray
    paths: np.ndarray
    model: str
    groups: np.ndarray | None = None
    splits: np.ndarray | None = None  # the source's own split, which data=vectors honours
    skipped: tuple[str, ...] = ()  # each broken photo that was left out, and why
    source: Path | None = None  # what was embedded, which `save` never replaces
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
        arrays = read_npz(path, ("embeddings", "labels", "paths"), ("model", "groups", "splits", "cameras"))
        if "model" not in arrays:
            raise InputError(f"{path} does not say which model made it. Write it with `metriclab embed`.")
        columns: dict[str, Any] = arrays | {"model": str(arrays["model"])}
        return cls(columns.pop("embeddings"), **columns)

    def save(self, path: str | Path) -> None:
        names = ("labels", "paths", "model", "groups", "splits", "cameras")
        texts = {name: getattr(self, name) for name in names}
        write_npz(output_file(path, EMBEDDINGS, [self.source]), self.vectors, **texts)
