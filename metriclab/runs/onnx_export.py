"""A network as an ONNX graph, checked against PyTorch."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from metriclab.console import say
from metriclab.errors import first_line, root_cause
from metriclab.models.embedder import Embedder, Head
from metriclab.models.seeding import generators_restored
from metriclab.runs.onnx_runtime import Graph
from metriclab.runs.onnx_weights import quiet_status, split_weights
from metriclab.runs.stored import NotExportable

_TOLERANCE = 1e-3  # of the distance between the two unit embeddings of one input
_OPSET = 18
_MOST_BYTES = 2 * 10**9  # of one protocol buffer


class Exported(NamedTuple):
    """A network's graph, the size of its embeddings, and how closely it follows PyTorch."""

    graph: Graph
    dim: int
    error: float  # the largest distance found between its embeddings and PyTorch's


def warn_if_not_exportable(model: Embedder, example: Tensor) -> None:
    """Tell the user now if `model`, which takes batches like `example`, could not be served once trained."""
    try:
        to_graph(model, example)
    except NotExportable as error:
        say(f"{error} It will train and be scored, but embed, index, search and export will refuse it.")


def to_graph(model: Embedder, example: Tensor | None = None) -> Exported:
    """A graph from any number of `images` in 0..1, or `vectors` like `example`'s, to unit `embeddings`.

    A built-in model needs no example.
    """
    if sum(weights.nbytes for weights in model.state_dict().values()) > _MOST_BYTES:
        raise NotExportable("it has over 2 GB of weights, which is more than one ONNX file can hold.")
    inputs = _examples(model, example)
    try:
        with quiet_status("Exporting the model to ONNX"), generators_restored(), torch.no_grad():
            # A copy, since tracing runs the user's code on tensors that hold no values.
            network = nn.Sequential(copy.deepcopy(model).cpu(), Head(1, None)).eval()
            graph = _convert(network, inputs[:2], "images" if hasattr(model.encoder, "spec") else "vectors")
            gaps = [graph(batch.numpy()) - network(batch).numpy() for batch in (inputs[:1], inputs)]
    except Exception as error:  # the exporter, the runtime and the user's code raise errors of many kinds
        cause = root_cause(error)
        raise NotExportable(first_line(cause)[:200].rstrip(". ") + ".") from cause
    distance = float(np.linalg.norm(np.concatenate(gaps), axis=1).max())
    if not distance <= _TOLERANCE:
        raise NotExportable(f"the graph's embeddings are {distance:.2g} from PyTorch's.")
    return Exported(graph, gaps[0].shape[1], distance)


def _convert(network: nn.Module, example: Tensor, name: str) -> Graph:
    program = torch.onnx.export(
        network,
        (example,),
        input_names=[name],
        output_names=["embeddings"],
        dynamic_shapes=({0: "batch"},),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
        custom_translation_table={torch.ops.aten.gelu.default: _gelu},
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths in them
    return split_weights(program.model_proto)


def _gelu(x: Any, approximate: str = "none") -> Any:
    """In the order of steps that ONNX Runtime knows, and fuses into one."""
    from onnxscript import opset18

    op: Any = opset18
    if approximate == "tanh":
        step = op.Tanh(op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        step = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, op.Add(step, 1.0)), 0.5)


def _examples(model: Embedder, example: Tensor | None) -> Tensor:
    """Five inputs, which is not the number that is traced."""
    random = torch.Generator().manual_seed(0)
    if spec := getattr(model.encoder, "spec", None):
        # Patches of colour with some grain, since plain noise looks all the same to a network.
        patches = nn.functional.interpolate(torch.rand(5, 3, 5, 5, generator=random), spec.preprocessing.size)
        return 0.9 * patches + 0.1 * torch.rand(patches.shape, generator=random)
    if example is None:
        return torch.randn(5, model.head.width, generator=random)
    return example.cpu()[torch.arange(5) % len(example)].contiguous()
