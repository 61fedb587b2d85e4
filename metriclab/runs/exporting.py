"""A network as an ONNX graph, checked against PyTorch."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple

import numpy as np
import torch
from rich.console import Console
from torch import Tensor, nn

from metriclab.console import console, say
from metriclab.errors import RunError
from metriclab.models.embedder import Embedder, Head
from metriclab.models.seeding import generators_restored

TOLERANCE = 1e-3  # of the distance between the two unit embeddings of one input
_OPSET = 18
_MOST_BYTES = 2 * 10**9  # of one protocol buffer


class Graph(NamedTuple):
    content: bytes
    dim: int
    distance: float  # the largest found between its embeddings and PyTorch's


class NotExportable(RunError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"This model cannot be exported to ONNX: {cause}")
        self.cause = cause


def say_if_not_exportable(model: Embedder, example: Tensor) -> None:
    """Tell the user now if `model`, which takes batches like `example`, could not be served once trained."""
    try:
        to_graph(model, example)
    except NotExportable as error:
        say(f"{error} It will train and be scored, but embed, index, search and export will refuse it.")


def to_graph(model: Embedder, example: Tensor | None = None) -> Graph:
    """A graph from any number of `images` in 0..1, or `vectors` like `example`'s, to unit `embeddings`.

    A built-in model needs no example.
    """
    from metriclab.runs.runtime import Session

    if sum(weights.nbytes for weights in model.state_dict().values()) > _MOST_BYTES:
        raise NotExportable("it has over 2 GB of weights, which is more than one ONNX file can hold.")
    inputs = _examples(model, example)
    try:
        with _quietly(), generators_restored(), torch.no_grad():
            # A copy, since tracing runs the user's code on tensors that hold no values.
            network = nn.Sequential(copy.deepcopy(model).cpu(), Head(1, None)).eval()
            graph = _convert(network, inputs[:2], "images" if hasattr(model.encoder, "spec") else "vectors")
            session = Session(graph, torch.get_num_threads())
            gaps = [session(batch.numpy()) - network(batch).numpy() for batch in (inputs[:1], inputs)]
    except Exception as error:  # the exporter, the runtime and the user's code raise errors of many kinds
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise NotExportable(str(error).strip().partition("\n")[0][:200].rstrip(". ") + ".") from error
    distance = float(np.linalg.norm(np.concatenate(gaps), axis=1).max())
    if not distance <= TOLERANCE:
        raise NotExportable(f"the graph's embeddings are {distance:.2g} from PyTorch's.")
    return Graph(graph, gaps[0].shape[1], distance)


def _convert(network: nn.Module, example: Tensor, name: str) -> bytes:
    program = torch.onnx.export(
        network,
        (example,),
        input_names=[name],
        output_names=["embeddings"],
        dynamic_shapes=({0: "batch"},),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths in them
    return program.model_proto.SerializeToString()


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


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own internals, and the check says whether the result is right."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    spinner = Console(file=console.file, quiet=console.quiet).status("Exporting the model to ONNX")
    try:
        with (
            spinner,
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()) as sink,
            redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(before)
