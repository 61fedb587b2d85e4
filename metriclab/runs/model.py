"""Between a PyTorch model and its stored files."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from metriclab.errors import InputError
from metriclab.models.embedder import Embedder, Encoder, EncoderSpec, Head
from metriclab.runs.config import flatten
from metriclab.runs.folder import RunFolder
from metriclab.runs.lineage import Lineage
from metriclab.runs.onnx_export import to_graph
from metriclab.runs.onnx_runtime import WEIGHTS_FILE
from metriclab.runs.stored import (
    CARD,
    FORMAT,
    GRAPH,
    WEIGHTS,
    CustomModel,
    ModelCard,
    NotExportable,
    StoredModel,
)
from metriclab.storage import atomic_write


def save_model(
    model: Embedder, folder: Path, trained_on: Lineage | None = None, example: Tensor | None = None
) -> None:
    """Write `model` to `folder`, with what it was `trained_on` if that is known.

    A model with parts of the user's own comes with an `example` batch of its inputs. It is exported now,
    while its code is at hand.
    """
    weights = save({name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()})
    head, spec, own = model.head, getattr(model.encoder, "spec", None), None
    if example is None:
        width, dim = head.width, head.dim if head.projection else None
    else:
        own, width, dim = (
            CustomModel(tuple(example.shape[1:]), str(example.dtype).removeprefix("torch.")),
            0,
            None,
        )
        try:
            graph, dim, gap = to_graph(model, example)
            hashes = _write(folder / GRAPH, graph.onnx), _write(folder / WEIGHTS_FILE, graph.weights)
            own = replace(own, sha256=hashes, error=gap)
        except NotExportable as error:
            own = replace(own, refusal=error.cause)
    sha256, distance = _write(folder / WEIGHTS, weights), _distance_of(RunFolder(folder), own)
    card = ModelCard(
        FORMAT,
        spec and asdict(spec),
        width,
        dim,
        sha256,
        asdict(trained_on) if trained_on else None,
        own,
        distance,
    )
    _write(folder / CARD, (json.dumps(asdict(card), indent=2) + "\n").encode())


def load_model(source: Path | StoredModel) -> Embedder:
    """The built-in model in a run's folder or an index, in evaluation mode."""
    stored = source if isinstance(source, StoredModel) else StoredModel.at(source)
    stored.require_built_in()
    card, weights = stored.card, _weights_of(stored)
    try:
        encoder = None if card.encoder is None else Encoder(stored.parsed(EncoderSpec, card.encoder))
        model = Embedder(encoder, Head(card.width, card.dim))
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise stored.damaged(error) from error
    return model.eval()


def inherit(model: Embedder, run: Path) -> bool:
    """Give `model` the weights of a finished run. True if that run's head fits as well as its backbone."""
    stored = StoredModel.at(run)
    card, weights = stored.card, _weights_of(stored)
    backbone, head = (
        {name.removeprefix(part): value for name, value in weights.items() if name.startswith(part)}
        for part in ("encoder.network.", "head.")
    )
    head_fits = bool(head) and _shapes(head) == _shapes(model.head.state_dict())
    if backbone and model.encoder:
        if _shapes(backbone) != _shapes(model.encoder.network.state_dict()):
            old = "a backbone of its own"
            if card.encoder and stored.preprocessing:
                old = f"the backbone {card.encoder.get('name')} at {stored.preprocessing.size} px"
            raise InputError(
                f"init_from: {run} has {old}, which does not fit this run's. Set backbone= and "
                "data.image_size= to match."
            )
        model.encoder.network.load_state_dict(backbone)
    elif (
        backbone
        or model.encoder
        or not (head_fits or (not head and card.width == getattr(model.head, "width", 0)))
    ):
        raise InputError(f"init_from: the model in {run} has other inputs or outputs than this run's.")
    if head_fits:
        model.head.load_state_dict(head)
    return head_fits


def lineage_of(folder: Path) -> Lineage:
    """What the model in `folder` was trained on."""
    return StoredModel.at(folder).lineage


def _distance_of(run: RunFolder, own: CustomModel | None) -> str | None:
    config = run.config() if run.configured else {}
    if config.get("distance"):
        return "its own distance"
    # The built-in heads give unit vectors, which Euclidean distances and cosines rank alike.
    return "Euclidean distance" if own and flatten(config).get("evaluator.metric") == "euclidean" else None


def _write(path: Path, content: bytes | memoryview) -> str:
    with atomic_write(path) as scratch:
        scratch.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def _weights_of(stored: StoredModel) -> dict[str, Tensor]:
    try:
        return load(bytes(stored.weights()))
    except SafetensorError as error:
        raise stored.damaged(error) from error


def _shapes(weights: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in weights.items()}
