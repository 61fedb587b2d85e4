"""Embeddings that remember which model made them, and their .npz file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from metriclab.data.tables import read_npz
from metriclab.errors import InputError
from metriclab.evaluation.inputs import as_matrix
from metriclab.serving.outputs import output_file
from metriclab.storage import replacing


@dataclass(frozen=True, eq=False)
class Embeddings:
    """Unit vectors, each with a label ("" for none) and a path. `model` is a `Model.fingerprint`."""

    vectors: np.ndarray
    labels: np.ndarray
    paths: np.ndarray
    model: str
    groups: np.ndarray | None = None
    skipped: tuple[str, ...] = ()  # each broken photo that was left out, and why
    splits: np.ndarray | None = None  # the source's own split, which data=vectors honours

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
        arrays = read_npz(path, ("embeddings", "labels", "paths"), ("model", "groups", "splits"))
        if "model" not in arrays:
            raise InputError(f"{path} does not say which model made it. Write it with `metriclab embed`.")
        return cls(
            arrays["embeddings"],
            arrays["labels"],
            arrays["paths"],
            str(arrays["model"]),
            arrays.get("groups"),
            splits=arrays.get("splits"),
        )

    def save(self, path: str | Path) -> None:
        arrays: dict[str, Any] = {"labels": self.labels, "paths": self.paths, "model": self.model}
        arrays |= {
            name: column for name in ("groups", "splits") if (column := getattr(self, name)) is not None
        }
        with replacing(output_file(path, ".npz")) as scratch, scratch.open("wb") as file:
            np.savez(file, embeddings=self.vectors, **arrays)


def is_npz(source: object) -> bool:
    return isinstance(source, str | Path) and Path(source).suffix.lower() == ".npz"
