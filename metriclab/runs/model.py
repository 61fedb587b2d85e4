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
from torch import Tensor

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


def save_model(
    model: Embedder, folder: Path, trained_on: Lineage | None = None, example: Tensor | None = None
) -> None:
    """Write `model` to `folder`, with what it was `trained_on` if that is known.

    A model with parts of the user's own comes with an `example` batch of its inputs.
    """
    weights = save({name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()})
    head, spec = model.head, getattr(model.encoder, "spec", None)
    width, dim = (0, 0) if example is not None else (head.width, head.dim if head.projection else None)
    shape = _Shape(FORMAT, spec, width, dim, hashlib.sha256(weights).hexdigest(), trained_on)
    with replacing(folder / "model.safetensors") as path:
        path.write_bytes(weights)
    with replacing(folder / "model.json") as path:
        path.write_text(json.dumps(asdict(shape), indent=2) + "\n")


def load_model(folder: Path) -> Embedder:
    """The model in `folder`, in evaluation mode."""
    shape = _read_shape(folder)
    weights = _read_weights(folder, shape)
    try:
        model = Embedder(Encoder(shape.encoder) if shape.encoder else None, Head(shape.width, shape.dim))
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise _damaged(folder, error) from error
    return model.eval()


def inherit(model: Embedder, run: Path) -> bool:
    """Give `model` the weights of a finished run. True if that run's head fits as well as its backbone."""
    shape = _read_shape(run)
    weights = _read_weights(run, shape)
    backbone, head = (
        {name.removeprefix(part): value for name, value in weights.items() if name.startswith(part)}
        for part in ("encoder.network.", "head.")
    )
    head_fits = bool(head) and _shapes(head) == _shapes(model.head.state_dict())
    if backbone and model.encoder:
        if _shapes(backbone) != _shapes(model.encoder.network.state_dict()):
            spec = shape.encoder
            old = (
                f"the backbone {spec.name} at {spec.preprocessing.size} px"
                if spec
                else "a backbone of its own"
            )
            raise InputError(
                f"init_from: {run} has {old}, which does not fit this run's. Set backbone= and "
                "data.image_size= to match."
            )
        model.encoder.network.load_state_dict(backbone)
    elif (
        backbone
        or model.encoder
        or not (head_fits or (not head and shape.width == getattr(model.head, "width", 0)))
    ):
        raise InputError(f"init_from: the model in {run} has other inputs or outputs than this run's.")
    if head_fits:
        model.head.load_state_dict(head)
    return head_fits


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


def _read_weights(folder: Path, shape: _Shape) -> dict[str, Tensor]:
    weights = (path := folder / "model.safetensors").read_bytes()
    if shape.sha256 not in (None, hashlib.sha256(weights).hexdigest()):
        raise InputError(
            f"{path} is damaged: it fails the checksum in model.json. Copy it again, or retrain."
        )
    try:
        return load(weights)
    except SafetensorError as error:
        raise _damaged(folder, error) from error


def _shapes(weights: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in weights.items()}


def _damaged(folder: Path, error: Exception) -> InputError:
    return InputError(f"The model in {folder} is damaged: {' '.join(str(error).split())[:200]}")
