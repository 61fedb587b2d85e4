"""A saved model: `model.json` for its shape and preprocessing, `model.safetensors` for its weights.

Neither file can name code to run, and building the model from them needs no network.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from metriclab.errors import InputError
from metriclab.models.embedder import Embedder, Encoder, EncoderSpec, Head
from metriclab.runs.folder import read_json
from metriclab.storage import replacing

FORMAT = 1


@dataclass(frozen=True)
class _Shape:
    format: int
    encoder: EncoderSpec | None
    width: int
    dim: int | None


def save_model(model: Embedder, folder: Path) -> None:
    head = model.head
    spec = model.encoder.spec if model.encoder else None
    shape = _Shape(FORMAT, spec, head.width, head.dim if head.projection else None)
    with replacing(folder / "model.safetensors") as path:
        path.write_bytes(save({name: value.cpu().contiguous() for name, value in model.state_dict().items()}))
    with replacing(folder / "model.json") as path:
        path.write_text(json.dumps(asdict(shape), indent=2) + "\n")


def load_model(folder: Path) -> Embedder:
    if not (folder / "model.json").is_file():
        raise InputError(f"{folder} holds no model.json. Give the folder of a finished run.")
    try:
        shape = TypeAdapter(_Shape).validate_python(read_json(folder / "model.json", FORMAT))
        model = Embedder(Encoder(shape.encoder) if shape.encoder else None, Head(shape.width, shape.dim))
        model.load_state_dict(load_file(folder / "model.safetensors"))
    except (ValidationError, SafetensorError, RuntimeError) as error:
        raise InputError(f"The model in {folder} is damaged: {' '.join(str(error).split())[:200]}") from error
    return model.eval()
