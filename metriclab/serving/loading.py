"""`metriclab.load`."""

from functools import partial
from pathlib import Path

import numpy as np

from metriclab.data.readers.images import lasting_settings
from metriclab.data.readers.vectors import read_vectors
from metriclab.errors import InputError
from metriclab.models.precision import Precision
from metriclab.runs.folder import RunFolder
from metriclab.runs.stored import StoredModel
from metriclab.serving.index_file import IndexFile
from metriclab.serving.model import HeldOut, Model

HELD_OUT = 2000  # photos of a part that calibration uses, and that an index keeps for it


def load(run: str | Path, device: str = "auto", precision: Precision = 32) -> Model:
    """The model of a finished run, or the one inside an index. No code from either is run.

    In float32, the default, it gives the same embeddings on every machine, up to rounding. `precision="auto"`
    takes a faster 16-bit type where the hardware has one.
    """
    path = Path(run).expanduser().absolute()
    if path.is_file():
        return IndexFile(path).model(device, precision)
    if not path.exists():
        raise InputError(f"There is no run folder at {run}.")
    folder = RunFolder(path)
    stored = StoredModel.at(path)
    settings = lasting_settings(folder.config().get("data", {})) if folder.configured else {}
    return Model(stored, partial(_held_out, folder), device, precision, settings)


def _held_out(folder: RunFolder, part: str) -> HeldOut | None:
    if not folder.embeddings_file(part).is_file():
        return None
    samples = read_vectors(folder.embeddings_file(part))
    samples = samples.take(slice(None, None, -(-len(samples) // HELD_OUT)))
    assert samples.vectors is not None
    lengths = np.linalg.norm(samples.vectors, axis=1, keepdims=True)  # an own head's need not be 1
    return HeldOut(samples.vectors / lengths.clip(1e-30), samples.labels)
