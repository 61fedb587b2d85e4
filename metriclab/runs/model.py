"""A saved model: `model.json` for its shape and preprocessing, `model.safetensors` for its weights.

Neither file can name code to run, and building the model from them needs no network.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save

from metriclab.errors import InputError
from metriclab.models.embedder import Embedder, Encoder, EncoderSpec, Head
from metriclab.runs.folder import read_json
from metriclab.runs.lineage import Lineage
from metriclab.storage import replacing

FORMAT = 2


@dataclass(frozen=True)
class _Shape:
    format: int
    encoder: EncoderSpec | None
    width: int
    dim: int | None
    sha256: str | None = None  # of model.safetensors; this and the next are absent from format 1
    trained_on: Lineage | None = None


def save_model(model: Embedder, folder: Path, trained_on: Lineage | None = None) -> None:
    """Write `model` to `folder`, with what it was `trained_on` if that is known."""
    head = model.head
    spec = model.encoder.spec if model.encoder else None
    weights = save({name: value.cpu().contiguous() for name, value in model.state_dict().items()})
    dim = head.dim if head.projection else None
    shape = _Shape(FORMAT, spec, head.width, dim, hashlib.sha256(weights).hexdigest(), trained_on)
    with replacing(folder / "model.safetensors") as path:
        path.write_bytes(weights)
    with replacing(folder / "model.json") as path:
        path.write_text(json.dumps(asdict(shape), indent=2) + "\n")


def load_model(folder: Path) -> Embedder:
    """The model in `folder`, in evaluation mode. Weights that fail their checksum are refused."""
    shape, path = _read_shape(folder), folder / "model.safetensors"
    weights = path.read_bytes()
    if shape.sha256 not in (None, hashlib.sha256(weights).hexdigest()):
        raise InputError(
            f"{path} is damaged: it fails the checksum in model.json. Copy it again, or retrain."
        )
    try:
        model = Embedder(Encoder(shape.encoder) if shape.encoder else None, Head(shape.width, shape.dim))
        model.load_state_dict(load(weights))
    except (SafetensorError, RuntimeError) as error:
        raise _damaged(folder, error) from error
    return model.eval()


def lineage_of(folder: Path) -> Lineage:
    """What the model in `folder` was trained on."""
    return _read_shape(folder).trained_on or Lineage.unrecorded(folder)


def _read_shape(folder: Path) -> _Shape:
    if not (folder / "model.json").is_file():
        raise InputError(f"{folder} holds no model.json. Give the folder of a finished run.")
    try:
        return TypeAdapter(_Shape).validate_python(read_json(folder / "model.json", FORMAT))
    except ValidationError as error:
        raise _damaged(folder, error) from error


def _damaged(folder: Path, error: Exception) -> InputError:
    return InputError(f"The model in {folder} is damaged: {' '.join(str(error).split())[:200]}")
