"""Whatever an index is searched for or given, brought to names and vectors."""

from numbers import Real
from typing import Any

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.arrays import as_array, refuse_rows
from metriclab.paths import is_npz
from metriclab.serving.embeddings import Embeddings
from metriclab.serving.model import Model
from metriclab.serving.photos import Photo, as_photos

_SHORTEST = 32  # rows of a matrix that may be a grey photo


def embed_queries(model: Model, given: Any) -> tuple[list[Photo], np.ndarray]:
    """What each item is, as far as that is known, and its embedding."""
    if not isinstance(given, Embeddings) and is_npz(given):
        given = model.embeddings_in(given)
    if isinstance(given, Embeddings):
        pairs = zip(given.paths.tolist(), given.labels.tolist(), strict=True)
        return [Photo(path, _no_pixels, label=label) for path, label in pairs], model.require_own(given)
    vectors = _as_vectors(given, model.dim) if model.takes_photos else model.embed(given)
    if vectors is not None:
        return [Photo(f"row {row}", _no_pixels, named=False) for row in range(len(vectors))], vectors
    photos = as_photos(given, model)
    return photos, model.embed(photos)


def _as_vectors(given: Any, dim: int) -> np.ndarray | None:
    """`given` as embeddings, unless it is photos. A grey photo's rows do not all have length 1."""
    first = given[0] if isinstance(given, list | tuple) and given else None
    listed = isinstance(first, Real | list | tuple) or getattr(first, "ndim", 0) == 1
    if not (listed or getattr(given, "ndim", 0) in (1, 2)):
        return None
    if not listed and "float" not in str(getattr(given, "dtype", "")):
        return None
    try:
        vectors = np.atleast_2d(as_array(given, "queries")).astype(np.float32, order="C", copy=False)
    except InputError:
        return None
    if vectors.ndim > 2:
        return None
    lengths = np.sqrt(np.vecdot(vectors, vectors))
    unit = abs(lengths - 1) < 0.01
    if vectors.shape[1] == dim and unit.all():
        return vectors / lengths[:, None]
    if listed or len(vectors) == 1 or unit.all() or (vectors.shape[1] == dim and len(vectors) < _SHORTEST):
        if vectors.shape[1] != dim:
            raise InputError(f"These vectors have {vectors.shape[1]} numbers, and this model's have {dim}.")
        refuse_rows(~unit, "of the vectors is not of length 1", "Give embeddings by this index's model.")
    return None


def _no_pixels() -> Any:
    raise InputError("A vector has no picture.")
