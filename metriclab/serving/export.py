"""A model as one ONNX file, checked against PyTorch before it is handed over."""

import copy
import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from metriclab.data.transforms import LARGE_PIXELS
from metriclab.errors import InputError, RunError
from metriclab.models.embedder import Embedder
from metriclab.outputs import Kind, output_file
from metriclab.serving.model import Model
from metriclab.storage import replacing

TOLERANCE = 1e-3  # of the distance between the two unit embeddings of one input
_OPSET = 18
_MOST_BYTES = 2 * 10**9  # of one protocol buffer
_SIMILARITY = "dot product of the embeddings, which have length 1"
_EXPORT = Kind("a model from `metriclab export`", _SIMILARITY.encode(), (".onnx",))


def export_onnx(model: Model, path: str | Path) -> float:
    """Write the file, and return the largest distance found between its embeddings and PyTorch's.

    It takes `images`, float32 N × 3 × H × W in 0..1 (or a head's `vectors`), and gives `embeddings`.
    If the check fails, whatever was at `path` stays.
    """
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError(
            f"Export needs three more packages: {sys.executable} -m pip install onnx onnxscript onnxruntime"
        )
    path = output_file(path, _EXPORT)
    if sum(weights.nbytes for weights in model.network.state_dict().values()) > _MOST_BYTES:
        raise InputError("This model has over 2 GB of weights, which is more than one ONNX file can hold.")
    # A copy of a traced torchvision model comes back in training mode.
    network = model.network if model.device.type == "cpu" else copy.deepcopy(model.network).cpu().eval()
    name = "images" if network.encoder else "vectors"
    with replacing(path) as scratch:
        try:
            _convert(network, name, _metadata(model), scratch)
            distance = _distance(network, name, scratch)
        except OSError:
            raise
        except Exception as error:  # the exporter and the runtime raise errors of many kinds
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
            raise RunError(f"This model cannot be exported to ONNX: {cause}") from error
        if not distance <= TOLERANCE:
            raise RunError(
                f"The ONNX model's embeddings are {distance:.2g} from PyTorch's, so it was not kept."
            )
    return distance


def _convert(network: Embedder, name: str, metadata: dict[str, str], path: Path) -> None:
    with _quietly():
        program = torch.onnx.export(
            network,
            (_examples(network, 2),),
            input_names=[name],
            output_names=["embeddings"],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(metadata)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths in them
    program.save(path, external_data=False)


def _distance(network: Embedder, name: str, path: Path) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
    distances = []
    for count in (1, 5):  # not the size that was traced
        examples = _examples(network, count)
        (found,) = session.run(["embeddings"], {name: examples.numpy()})
        with torch.no_grad():
            distances.append(np.linalg.norm(found - network(examples).numpy(), axis=1))
    return float(np.concatenate(distances).max())


def _examples(network: Embedder, count: int) -> Tensor:
    random = torch.Generator().manual_seed(count)
    if network.encoder is None:
        return torch.randn(count, network.head.width, generator=random)
    # Patches of colour with some grain, since plain noise looks all the same to a network.
    size = network.encoder.spec.preprocessing.size
    patches = torch.nn.functional.interpolate(torch.rand(count, 3, 5, 5, generator=random), size)
    return 0.9 * patches + 0.1 * torch.rand(patches.shape, generator=random)


def _metadata(model: Model) -> dict[str, str]:
    facts = {"model": model.fingerprint, "similarity": _SIMILARITY}
    if model.network.encoder is None:
        return facts
    rule = model.preprocessing
    view = f"the centre square whose side is {rule.crop_fraction:g} of the shorter side"
    words = (
        "Turn the photo upright by its EXIF tag, and make it RGB, with transparency on white. "
        f"If it has over {LARGE_PIXELS:,} pixels, average blocks of f x f, "
        f"where f = max(1, floor(shorter side / {1.5 * rule.size:g})). "
        f"Resize {view if rule.resize == 'crop' else 'all of it'} to {rule.size} x {rule.size}, "
        f"{rule.interpolation} with antialiasing, as Pillow does. Divide by 255. The model normalises."
    )
    return facts | {"preprocessing": json.dumps(asdict(rule)), "resize_rule": words}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own internals, and the check says whether the result is right."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
