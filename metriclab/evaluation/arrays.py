"""Turns the caller's arrays, tensors and lists into checked NumPy arrays."""

from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np

from metriclab.errors import InputError


def gpu_of(values: Any) -> Any:
    """The CUDA device that holds `values`, or None."""
    return values.device if getattr(values, "is_cuda", False) else None


def as_array(values: Any, name: str) -> np.ndarray:
    """`values` as real numbers. An array is not copied."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if values.element_size() < 4 else values).numpy()  # NumPy has no bf16
    try:
        matrix = np.asarray(values)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The {name} must be one array of numbers, with rows of equal length.") from error
    if not np.can_cast(matrix.dtype, np.float64):
        raise InputError(f"The {name} must be real numbers, not {matrix.dtype}.")
    return matrix


def as_matrix(values: Any, name: str, finite: bool = True) -> np.ndarray:
    """`values` as a matrix with one row per item. An array is not copied."""
    matrix = as_array(values, name)
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"The {name} must have shape (items, dimensions), neither 0, not {matrix.shape}.")
    if finite and not np.isfinite([matrix.min(), matrix.max()]).all():
        finite_rows = np.isfinite(matrix).all(axis=1)
        refuse_rows(
            ~finite_rows, f"of the {name} holds NaN or infinity", "Remove it, or check what produced it."
        )
    return matrix


def as_queries_and_gallery(embeddings: Any, gallery: Any) -> dict[str, np.ndarray]:
    """The queries, and the gallery if there is one, under their names."""
    sides = {"embeddings": as_matrix(embeddings, "embeddings")}
    if gallery is not None:
        sides["gallery"] = as_matrix(gallery, "gallery")
    widths = [matrix.shape[1] for matrix in sides.values()]
    if widths[0] != widths[-1]:
        raise InputError(
            f"The queries have {widths[0]} dimensions and the gallery has {widths[-1]}. "
            "Embed both with the same model."
        )
    return sides


def distinct_values(name: str, values: Any, example: object) -> tuple[Any, ...]:
    """A setting's distinct `values`, in order."""
    with suppress(TypeError):
        if not isinstance(values, str):
            return tuple(dict.fromkeys(map(_as_python, values)))
    raise InputError(f"{name} must be a list, such as {example}, not {values!r}.")


def refuse_rows(bad: np.ndarray, problem: str, advice: str) -> None:
    if count := np.count_nonzero(bad):
        others = f" ({count:,} such rows in all)" if count > 1 else ""
        raise InputError(f"Row {bad.argmax()} {problem}{others}. {advice}")


def encode(values: Any, name: str, rows: int, codebook: dict[Any, int]) -> np.ndarray:
    """One code per value: its number in `codebook`, where new values are entered. A missing value gets −1.

    Values are compared as Python objects and never cast, so 2²⁴ + 1 is not 2²⁴ and "007" is not "7".
    """
    if getattr(values, "ndim", 1) == 2 and values.shape[1] == 1:
        values = values.squeeze(1)
    ordered = isinstance(values, Iterable) and not isinstance(values, str | bytes | Set | Mapping)
    if not ordered or getattr(values, "ndim", 1) != 1:
        raise InputError(f"The {name} must be a flat sequence with one value for each row.")
    items = values.tolist() if hasattr(values, "tolist") else [_as_python(item) for item in values]
    if len(items) != rows:
        raise InputError(f"There are {len(items):,} {name} for {rows:,} rows. Give one for each row.")
    try:
        codes = {item: _code_of(item, codebook) for item in dict.fromkeys(items)}
    except TypeError as error:
        raise InputError(f"The {name} must be single values, such as numbers or text ({error}).") from error
    return np.array([codes[item] for item in items], np.int32)


def _as_python(item: Any) -> Any:
    # Tensors hash by identity, so a list of them would otherwise be all singletons.
    return item.tolist() if hasattr(item, "tolist") else item


def _code_of(item: Any, codebook: dict[Any, int]) -> int:
    # NaN and pandas' NA are the values that do not equal themselves.
    missing = item is None or (item == item) is not True or (isinstance(item, str) and not item.strip())
    return -1 if missing else codebook.setdefault(item, len(codebook))
