"""A model as one ONNX file, checked against PyTorch before it is handed over."""

import json
from dataclasses import asdict
from pathlib import Path

from metriclab.data.transforms import LARGE_PIXELS
from metriclab.outputs import Kind, output_file
from metriclab.serving.graphs import exported
from metriclab.serving.model import Model
from metriclab.storage import atomic_write

_SIMILARITY = "dot product of the embeddings, which have length 1"
_EXPORT = Kind("a model from `metriclab export`", _SIMILARITY.encode(), (".onnx",))


def export_onnx(model: Model, path: str | Path) -> float:
    """Write a model as one ONNX file, which has been checked against PyTorch.

    The graph takes `images`, float32 N × 3 × H × W in 0..1, or the `vectors` that the model was trained on.
    It gives `embeddings` of length 1. Normalisation is inside it, and its metadata says how to resize.

    Args:
        model: What `load` returned. One in int8 gives an int8 graph, and any other a float32 one.
        path: A name that ends in .onnx. A file there is replaced only if it is such an export.

    Returns:
        The largest distance that was found between the graph's embeddings and PyTorch's.

    Raises:
        InputError: The name is wrong, or writing would replace another kind of file.
        RunError: The network cannot be exported, or its graph fails the check. Nothing is written then.
    """
    from metriclab.runs.onnx_weights import merge_weights

    path = output_file(path, _EXPORT)
    served = model.served if model.precision == "int8" and model.served else exported(model.stored)
    graph = merge_weights(served.graph)
    for key, value in _metadata(model).items():
        graph.metadata_props.add(key=key, value=value)
    with atomic_write(path) as scratch:
        scratch.write_bytes(graph.SerializeToString())
    return served.error


def _metadata(model: Model) -> dict[str, str]:
    facts = {"model": model.fingerprint, "similarity": _SIMILARITY}
    if not model.takes_photos:
        return facts
    if model.precision == "int8":
        facts["batch"] = "Give one image at a time: int8 scales may be taken from the whole batch."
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
