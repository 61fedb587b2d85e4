"""The one reader and the one writer of .npz files."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from metriclab.errors import InputError
from metriclab.paths import existing
from metriclab.storage import atomic_write


def read_npz(
    path: str | Path, required: Iterable[str], optional: Iterable[str] = ()
) -> dict[str, np.ndarray]:
    """The named arrays of an .npz file. Pickles, which can run code, are never loaded."""
    path, arrays = Path(path).expanduser(), {}
    with _opened(path) as archive:
        for key in [*required, *(key for key in optional if key in archive.files)]:
            if key not in archive.files:
                held = ", ".join(archive.files) or "nothing"
                raise InputError(f"{path} has no array '{key}' (it holds {held}). Save one under that key.")
            try:
                arrays[key] = np.asarray(archive[key])
            except ValueError as error:
                if "pickle" not in str(error):
                    raise zipfile.BadZipFile from None
                raise InputError(
                    f"'{key}' in {path} holds pickled objects, which can run code and are never loaded. "
                    "Save it as numbers or text, as in np.array(values, dtype=str)."
                ) from None
    return arrays


def keys_of(path: Path) -> list[str]:
    """The names of the arrays in an .npz file."""
    with _opened(path.expanduser()) as archive:
        return archive.files


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    existing(path, "file")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise InputError(f"{path} is not an .npz file, or is damaged. Write it with np.savez.") from None
    except (OSError, MemoryError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def write_npz(path: Path, embeddings: np.ndarray, **texts: np.ndarray | str | None) -> None:
    """Write `embeddings` in one step, with each of `texts` that is not None as a Unicode array."""
    arrays: dict[str, Any] = {name: np.asarray(text, str) for name, text in texts.items() if text is not None}
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        np.savez(file, embeddings=embeddings, **arrays)
