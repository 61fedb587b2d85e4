"""How an index compresses a vector: PCA to fewer dimensions, and scalar or binary quantisation."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks
from metriclab.range_checks import require_choice, require_count

BITS = {"float32": 32, "int8": 8, "binary": 1}  # for each dimension
_FITTED_ON = 20_000


@dataclass(frozen=True, eq=False)
class Codec:
    """Turns embeddings into the stored `codes` ("float32", "int8" or "binary") of `dim` dimensions."""

    codes: str
    dim: int
    # A centred PCA: dim × (the model's dimensions + 1), with the offset last. None for no PCA.
    projection: np.ndarray | None = None

    @classmethod
    def fit(cls, vectors: np.ndarray, dim: int | None, codes: str) -> Self:
        width = vectors.shape[1]
        dim = checked_dim(width, dim, codes)
        if dim == width and codes != "binary":
            return cls(codes, dim)
        if len(vectors) <= dim < width:
            raise InputError(
                f"{len(vectors):,} photos are too few to choose {dim} dimensions. Raise or omit --dim."
            )
        random = np.random.default_rng(0)
        sample = vectors[random.permutation(len(vectors))[:_FITTED_ON]].astype(np.float64)
        mean = sample.sum(0) / (len(sample) + 1)  # not quite the mean, which would leave a lone photo nothing
        axes = np.linalg.eigh((sample - mean).T @ (sample - mean))[1].T[::-1][:dim]
        if codes == "binary":  # every bit counts the same, so each must carry as much of the variance
            axes = np.linalg.qr(random.normal(size=(dim, dim)))[0] @ axes
        return cls(codes, dim, np.column_stack([axes, -axes @ mean]).astype(np.float32))

    def __str__(self) -> str:
        return f"{self.dim} dimensions in {self.codes}"

    @property
    def is_lossless(self) -> bool:
        return self.codes == "float32" and self.projection is None

    @property
    def size(self) -> int:
        """Bytes for each vector."""
        return self.dim * BITS[self.codes] // 8

    @property
    def dtype(self) -> str:
        return "float32" if self.codes == "float32" else "uint8"

    def query(self, vectors: np.ndarray) -> np.ndarray:
        """A model's embeddings as they are compared with decoded ones."""
        return self.decode(self.encode(vectors)) if self.codes == "binary" else self._project(vectors)

    def encode(self, vectors: np.ndarray) -> np.ndarray:
        if self.is_lossless:
            return vectors
        parts = [vectors[part] for part in blocks(len(vectors), 2**14)] or [vectors]
        return np.concatenate([self.quantise(self._project(part)) for part in parts])

    def decode(self, codes: np.ndarray) -> np.ndarray:
        if self.codes == "binary":
            return (np.array([-1, 1], np.float32) / np.float32(self.dim**0.5))[np.unpackbits(codes, axis=1)]
        return (
            codes
            if self.codes == "float32"
            else ((np.arange(256, dtype=np.float32) + 0.5) / 127.5 - 1)[codes]
        )

    def _project(self, vectors: np.ndarray) -> np.ndarray:
        if self.projection is None:
            return vectors
        projected = vectors @ self.projection[:, :-1].T + self.projection[:, -1]
        return projected / np.sqrt(np.vecdot(projected, projected) + np.float32(1e-30))[:, None]

    def quantise(self, vectors: np.ndarray) -> np.ndarray:
        """The codes of vectors that are projected already."""
        if self.codes == "binary":
            return np.packbits(vectors > 0, axis=1)
        # The steps span all of −1..1, so that no photo that is added later falls outside them.
        return vectors if self.codes == "float32" else ((vectors + 1) * 127.5).clip(0, 255).astype(np.uint8)


def checked_dim(width: int, dim: int | None, codes: str) -> int:
    """The dimensions that are kept of a model's `width`."""
    step = 8 if require_choice("codes", codes, BITS) == "binary" else 1
    dim = require_count("dim", width - width % step if dim is None else dim, 2, width)
    if dim % step:
        raise InputError(f"Binary codes need a dim that is a multiple of 8, not {dim}.")
    return dim
