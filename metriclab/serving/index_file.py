"""The stored index: one safetensors file of plain arrays and JSON. docs/search.md describes it."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from metriclab.data.readers.images import Settings, lasting_settings
from metriclab.errors import InputError
from metriclab.models.precision import Precision
from metriclab.outputs import Kind
from metriclab.runs.stored import CARD, GRAPH, WEIGHTS, StoredModel
from metriclab.serving.calibration import Calibration
from metriclab.serving.cells import Cells
from metriclab.serving.checksums import Verifier, checksums_of, unverified
from metriclab.serving.entries import Entries
from metriclab.serving.model import HeldOut, Model
from metriclab.storage import replacing, require_format

FORMAT = 2
INDEX = Kind("a metriclab index", rb'"metriclab\.index":"')
_KEY = "metriclab.index"
_SMALL = 2**22  # bytes of an array that is verified on opening
_MODEL_FILES = (CARD, WEIGHTS, GRAPH)
_VERIFIED_ON_USE = ("vectors", "entries.text", "entries.starts", *_MODEL_FILES)
_AGAIN = "Build it again with `metriclab index --rebuild`."
_STRANGERS = ("strangers", "test", "own")


@dataclass(frozen=True)
class _Header:
    format: int
    root: str
    root_from_index: str
    mounts: list[str]
    probes: int
    recall: float | None
    calibrated_on: str
    held_out_labels: dict[str, list[str]]
    columns: Settings = field(default_factory=dict)  # and all other settings for reading data


class IndexFile:
    """Opening one maps it, and reads only its small arrays. It stays as it was if the file is replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"There is no index file at {path}. Make one with `metriclab index`.")
        try:
            with safe_open(path, "pt") as file:  # torch's tensors share the mapping; NumPy's would be copies
                header = json.loads(text := (file.metadata() or {})[_KEY])
                require_format(header["format"], FORMAT, path)
                self._arrays = {name: file.get_tensor(name).numpy() for name in file.keys()}  # noqa: SIM118
            self._header = TypeAdapter(_Header).validate_python(header)
            self._verifiers: dict[str, Callable[..., None]] = {}
            if self._header.format > 1:
                self._prepare_verifiers(self._arrays | {"header": _as_array(text)})
            self._unpack()
        except InputError:
            raise
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is not a metriclab index, or is damaged. {_AGAIN}") from None

    def verify(self) -> None:
        """Read all of the file, and refuse it if any part is damaged."""
        for verify in self._verifiers.values():
            verify()

    def _prepare_verifiers(self, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            if not name.startswith("checksums."):
                self._verifiers[name] = Verifier(array, arrays[f"checksums.{name}"], name, self.path)
                if array.nbytes <= _SMALL or name not in _VERIFIED_ON_USE:
                    self._verifiers[name]()

    def _verifier(self, name: str) -> Callable[..., None]:
        return self._verifiers.get(name, unverified)

    def _unpack(self) -> None:
        header, array = self._header, self._array
        self.mounts = header.mounts
        self.cells = Cells(
            array("vectors", "float32", 2),
            array("cells.starts", "int64"),
            array("cells.centres", "float32", 2),
            header.probes,
            header.recall,
            self._verifier("vectors"),
        )
        self.entries = Entries(
            array("entries.text", "uint8"),
            array("entries.starts", "int64"),
            self._verifier("entries.text"),
            self._verifier("entries.starts"),
        )
        scores = (array(f"calibration.{name}", "float32") for name in _STRANGERS)
        self.calibration = Calibration(header.calibrated_on, *scores)
        self._model_files = {name: array(name, "uint8") for name in _MODEL_FILES if name in self._arrays}
        self._held_out = {
            part: HeldOut(array(f"held_out.{part}", "float32", 2), np.array(labels))
            for part, labels in header.held_out_labels.items()
        }
        (rows, dim), starts = self.cells.vectors.shape, self.cells.starts
        if not (
            0 < rows == len(self.entries)
            and 0 < header.probes < len(starts)
            and self.cells.centres.shape == (len(starts) - 1, dim)
            and (starts[0], starts[-1]) == (0, rows)
            and (np.diff(starts) >= 0).all()
            and np.isfinite(self.cells.centres).all()
            and all(part.vectors.shape == (len(part.labels), dim) for part in self._held_out.values())
        ):
            raise ValueError("The arrays do not fit each other.")

    def _array(self, name: str, dtype: str, axes: int = 1) -> np.ndarray:
        if (self._arrays[name].dtype, self._arrays[name].ndim) != (dtype, axes):
            raise TypeError(name)
        return self._arrays[name]

    @property
    def root(self) -> Path:
        """The photos' folder: where it was or, if it moved along with the index, where it is now."""
        old = Path(self._header.root)
        beside = (self.path.resolve().parent / self._header.root_from_index).resolve()
        return beside if self._header.root and not old.exists() and beside.exists() else old

    def model(self, device: str, precision: Precision) -> Model:
        def read(name: str) -> bytes:
            if name not in self._model_files:
                raise InputError(f"{self.path} is damaged: it has no {name}. {_AGAIN}")
            self._verifier(name)()
            return self._model_files[name].tobytes()

        settings = lasting_settings(self._header.columns)
        model = Model(StoredModel(self.path, read), self._held_out.get, device, precision, settings)
        if model.dim != self.cells.vectors.shape[1]:
            raise InputError(f"{self.path} is damaged: its model does not fit its vectors.")
        return model


def write_index(
    path: Path,
    model: Model,
    cells: Cells,
    entries: Entries,
    calibration: Calibration,
    root: Path | None,
    mounts: list[str],
) -> None:
    held_out = {part: photos for part in ("val", "test") if (photos := model.held_out(part))}
    header = _Header(
        FORMAT,
        str(root or ""),
        os.path.relpath(root, path.parent) if root and root.drive == path.drive else "",
        mounts,
        cells.probes,
        cells.recall,
        calibration.source,
        {part: photos.labels.tolist() for part, photos in held_out.items()},
        model.data_settings,
    )
    arrays = {
        "vectors": cells.vectors,
        "cells.starts": cells.starts,
        "cells.centres": cells.centres,
        "entries.text": entries.text,
        "entries.starts": entries.starts,
        **{f"calibration.{name}": getattr(calibration, name) for name in _STRANGERS},
        **{f"held_out.{part}": photos.vectors for part, photos in held_out.items()},
    }
    # safetensors writes through a private file of its own, which a kill must not leave lying about.
    with replacing(path) as scratch, TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder:
        stored = model.stored
        card = _as_array(json.dumps(asdict(replace(stored.card, trained_on=stored.lineage))))
        name, content = (GRAPH, stored.graph()) if stored.card.own else (WEIGHTS, stored.weights())
        arrays |= {CARD: card, name: np.frombuffer(content, np.uint8)}
        scratch.touch()
        text, written = json.dumps(asdict(header)), Path(folder, "index")
        covered = arrays | {"header": _as_array(text)}
        arrays |= {f"checksums.{name}": checksums_of(array) for name, array in covered.items()}
        try:
            save_file(arrays, written, {_KEY: text})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        shutil.copymode(path if path.exists() else scratch, written)
        written.replace(scratch)


def _as_array(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)
