"""`metriclab.load`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from metriclab.data.npz import read_npz
from metriclab.paths import is_backbone, require_model
from metriclab.runs.pretrained import pretrained_model
from metriclab.runs.stored import StoredModel
from metriclab.serving.embeddings import HeldOut
from metriclab.serving.index_file import IndexFile
from metriclab.serving.model import Model

HELD_OUT = 2000  # photos of a part that calibration uses, and that an index keeps for it


def load(run: str | Path, device: str = "auto", precision: str | int | None = None) -> Model:
    """Load a trained model, to embed images with. No code from its files is run.

    Args:
        run: A finished run's folder, an index file, or a backbone's name such as "dinov2_small", which
            stands for that backbone without any training.
        device: "cpu", or one such as "cuda:0". The default, "auto", takes a GPU if there is one.
        precision: 32, which gives the same embeddings on every machine up to rounding; "int8", for photos on
            a CPU; "bf16" or 16; or "auto" for a 16-bit type where the hardware has one. The default is 32,
            or an index's own.

    Returns:
        The model, with the preprocessing that it was trained for.

    Raises:
        InputError: `run` is missing, unfinished or damaged, or the device or precision cannot be used.
    """
    require_model(run)
    path = Path(run).expanduser().absolute()
    if path.is_file():
        return IndexFile(path).model(device, precision)
    if is_backbone(run):
        return Model(pretrained_model(str(run)), device=device, precision=precision or 32)
    model = Model(
        StoredModel.at(path), partial(_held_out, path), device, precision or 32, partial(_data, path)
    )
    with suppress(ModuleNotFoundError):  # metriclab-search alone reads no folders, so it needs none
        _ = model.data_settings  # now, while the run is surely there
    return model


def _data(run: Path) -> dict[str, Any]:
    from metriclab.runs.folder import RunFolder

    return RunFolder(run).config().get("data", {}) if RunFolder(run).configured else {}


def _held_out(run: Path, part: str) -> HeldOut | None:
    if not (file := run / f"{part}.npz").is_file():
        return None
    vectors, labels = read_npz(file, ("embeddings", "labels")).values()
    rows = slice(None, None, -(-len(labels) // HELD_OUT))
    lengths = np.linalg.norm(vectors[rows], axis=1, keepdims=True)  # an own head's need not be 1
    return HeldOut((vectors[rows] / lengths.clip(1e-30)).astype(np.float32), labels[rows].astype(str))
