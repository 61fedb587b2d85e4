"""Embeddings that were computed elsewhere, in an .npz file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from metriclab.data.npz import read_npz
from metriclab.data.samples import SPLITS, Samples, split_names
from metriclab.errors import InputError, unknown
from metriclab.paths import require_data

_COLUMNS = ("group", "camera", "split")  # as a CSV calls them; the plural is the usual name here


def read_vectors(root: str | Path, keep_float64: bool = False) -> Samples:
    """Read embeddings that were computed elsewhere (`data=vectors`).

    Args:
        root: An .npz file with `embeddings` (N × D) and `labels` (N), and with any of `paths`, `groups`,
            `cameras` and `splits` (N each).
        keep_float64: Give float64 if the file's type is one that float32 cannot hold exactly. By default the
            vectors are float32.

    Returns:
        A row for each vector, with the matrix as `vectors`.

    Raises:
        InputError: The file is missing, damaged or pickled, an array has the wrong shape, a vector is not
            finite, or a label is blank.
    """
    path = require_data(root, "vectors")
    optional = ("paths", "model", *_COLUMNS, *(f"{name}s" for name in _COLUMNS))
    arrays = read_npz(path, ("embeddings", "labels"), optional)
    from_embed = arrays.pop("model", None) is not None  # `metriclab embed` takes photos that have no label
    for name in arrays.keys() & _COLUMNS:
        arrays.setdefault(f"{name}s", arrays.pop(name))
    vectors = arrays.pop("embeddings")
    if vectors.ndim != 2 or not vectors.size or vectors.dtype.kind not in "fiub":
        raise InputError(f"'embeddings' in {path} must be N×D numbers, not {vectors.dtype} {vectors.shape}.")
    wide = keep_float64 and not np.can_cast(vectors.dtype, np.float32)
    with np.errstate(over="ignore"):
        vectors = np.ascontiguousarray(vectors, dtype=np.float64 if wide else np.float32)
    if len(bad := np.flatnonzero(~(np.isfinite(vectors.min(axis=1)) & np.isfinite(vectors.max(axis=1))))):
        raise InputError(
            f"'embeddings' in {path} has NaN or infinity in row {bad[0]}, counting from 0 "
            f"({len(bad):,} of {len(vectors):,} rows). Remove those rows, or compute them again."
        )

    text = {key: as_text(values, f"'{key}' in {path}", len(vectors)) for key, values in arrays.items()}
    labels, groups, splits = text["labels"], text.get("groups"), text.get("splits")
    blank = labels == ""
    if blank.all() or (blank.any() and not from_embed):
        raise InputError(
            f"'labels' in {path} is blank or NaN in row {blank.argmax()}. Label that row, or remove it."
        )
    if splits is not None:
        splits = split_names(splits)
        if (wrong := (splits == "") & ~blank).any():
            row = wrong.argmax()
            raise InputError(f"{path}, row {row}: {unknown('split', text['splits'][row], SPLITS)}")
    rows = np.arange(len(vectors)).astype(f"U{len(str(len(vectors)))}")
    places = np.strings.add("row ", rows) if groups is not None and "" in groups else None
    paths, folder = text.get("paths", rows), path.absolute().parent
    samples = Samples(paths, labels, folder, groups=groups, places=places, splits=splits, vectors=vectors)
    samples = replace(samples, cameras=text.get("cameras"))
    if not blank.any():
        return samples
    note = f"Passed over {blank.sum():,} row(s) of {path.name} that have no label."
    return replace(samples.take(~blank), notes=(note,))


def as_text(values: np.ndarray, name: str, rows: int) -> np.ndarray:
    """One string a row, with every digit of a number, and "" for NaN."""
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{name} has shape {values.shape}, and needs one entry for each of {rows:,} rows.")
    if values.dtype.kind == "V":
        raise InputError(f"{name} holds records, and must hold numbers or text.")
    values = values.reshape(rows)
    if values.dtype.kind == "S":
        return np.strings.decode(values, "utf-8", "backslashreplace")
    if values.dtype.kind == "f":
        return np.where(np.isnan(values), "", (values + 0).astype(str))  # adding 0 turns -0.0 into 0.0
    return values.astype(str, copy=False)
