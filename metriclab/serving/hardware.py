"""Where and in which precision a model runs. Only a GPU or 16 bits load torch."""

import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks
from metriclab.range_checks import require_choice
from metriclab.runs.stored import StoredModel
from metriclab.serving.graphs import require_torch

if TYPE_CHECKING:
    from metriclab.serving.model import Model

_PRECISIONS = {
    **dict.fromkeys(("32", "32-true", "float32"), "float32"),
    **dict.fromkeys(("bf16", "bf16-mixed"), "bfloat16"),
    **dict.fromkeys(("16", "fp16", "16-mixed"), "float16"),
    "int8": "int8",
    "auto": "auto",
}


def choose(stored: StoredModel, device: str, precision: str | int) -> tuple[str, str]:
    """The device, and the name of the type that the model computes in, with no `auto` left."""
    device, kind = str(device), _PRECISIONS[require_choice("precision", str(precision), _PRECISIONS)]
    if kind == "int8" and not (stored.preprocessing and device in ("auto", "cpu")):
        raise InputError("Precision int8 is for models of photos, on a CPU.")
    only_graph = stored.card.own or kind == "int8" or not ("torch" in sys.modules or find_spec("torch"))
    if device == "auto" and (only_graph or not _may_have_gpu()):
        device = "cpu"
    if kind == "auto" and only_graph:
        kind = "float32"
    if device == "cpu" and kind in ("float32", "int8"):
        return device, kind

    require_torch(stored)
    import torch

    from metriclab.models.precision import compute_dtype

    stored.require_built_in()
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(
            f"There is no device '{device}' here. Choose auto, cpu, or one such as cuda:0."
        ) from None
    if kind == "auto":
        kind = str(compute_dtype("auto", torch.device(device))).removeprefix("torch.")
    return device, kind


def in_torch(model: "Model", inputs: Any, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Batches of embeddings, of an array of `inputs` or of the photos that this function gives for `rows`."""
    network = model.network
    import torch

    from metriclab.models.batches import Images, Vectors, embed

    source = Images(inputs, model.preprocessing) if model.takes_photos else Vectors(torch.from_numpy(inputs))
    device, dtype = torch.device(model.device), getattr(torch, model.precision)
    for part in blocks(len(rows), 256):
        yield part, embed(network, source, rows[part], device, dtype).cpu().numpy()


def _may_have_gpu() -> bool:
    """Asking torch takes seconds, so first look for a driver."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    return (
        "torch" in sys.modules
        or any(Path(name).exists() for name in drivers)
        or bool(shutil.which("nvidia-smi"))
    )
