"""What needs the onnx package: moving a graph's weights to external data and back, and int8 quantisation."""

import io
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
from onnx.external_data_helper import set_external_data
from rich.console import Console

from metriclab.console import console, say
from metriclab.runs.onnx_runtime import WEIGHTS_FILE, Graph


def split_weights(model: onnx.ModelProto) -> Graph:
    """`model` with its weights as external data, which ONNX Runtime can use without a copy."""
    weights = bytearray()
    for tensor in model.graph.initializer:
        if len(content := tensor.raw_data) >= 1024:
            set_external_data(tensor, WEIGHTS_FILE, len(weights), len(content))
            tensor.ClearField("raw_data")
            weights += content + bytes(-len(content) % 64)
    return Graph(model.SerializeToString(), memoryview(weights))


def merge_weights(graph: Graph) -> onnx.ModelProto:
    """`graph` as one self-contained ONNX model."""
    model = onnx.load_from_string(bytes(graph.onnx))
    for tensor in model.graph.initializer:
        if place := {entry.key: entry.value for entry in tensor.external_data}:
            start = int(place["offset"])
            tensor.raw_data = bytes(graph.weights[start : start + int(place["length"])])
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def quantised(graph: Graph, batches: Iterable[np.ndarray]) -> Graph:
    """`graph` in 8-bit integers. Give it one photo at a time, since its scales may follow the whole batch.

    A convolutional network takes fixed scales from `batches`. Depthwise convolutions lose much and gain no
    speed, so in a network that has some only the matrix products are quantised, as in a transformer.
    """
    from onnxruntime import quantization

    model = merge_weights(graph)
    del model.graph.value_info[:]
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    kernels = [shapes.get(node.input[1], (0, 0)) for node in model.graph.node if node.op_type == "Conv"]
    convolutional = 2 * sum(map(np.prod, kernels)) > sum(map(np.prod, shapes.values()))
    # Without the reduced range, sums would overflow on CPUs that have no VNNI.
    options = {"per_channel": True, "reduce_range": True}
    with quiet_status("Quantising the model"), TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        if convolutional and all(kernel[1] > 1 for kernel in kernels[1:]):
            feeds = ({"images": batch} for batch in batches)
            quantization.quantize_static(
                model,
                path,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
                activation_type=quantization.QuantType.QUInt8,
                **options,
            )
        else:
            quantization.quantize_dynamic(model, path, ["MatMul"], **options)
        return split_weights(onnx.load(path))


@contextmanager
def quiet_status(title: str) -> Iterator[None]:
    """Show that work goes on, and hide what the libraries remark on their own internals meanwhile."""
    before, sink = logging.root.manager.disable, io.StringIO()
    spinner = Console(file=console.file, quiet=console.quiet).status(title)
    if not console.is_terminal:
        say(f"{title}.")
    logging.disable(logging.CRITICAL)
    try:
        with spinner, warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(before)
