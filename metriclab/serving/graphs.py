"""The graph that serves a model. It is made on first need, and kept beside the run or else in the cache."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Self

import numpy as np

from metriclab.cache.files import unless_unwritable
from metriclab.errors import InputError
from metriclab.runs.archive import Archive, Damaged, as_array, write_archive
from metriclab.runs.onnx_runtime import Graph
from metriclab.runs.pretrained import cached_file
from metriclab.runs.stored import StoredModel
from metriclab.serving.embeddings import HeldOut

_KEY, _FORMAT = "metriclab.graph", 2


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """A graph of some precision, with what is known of it."""

    graph: Graph
    error: float  # the largest distance found between its embeddings and PyTorch's
    cost: str = ""  # of int8, in words
    held_out: dict[str, HeldOut] = field(default_factory=dict)  # as an int8 graph embeds them

    @classmethod
    def read(cls, archive: Archive, precision: str) -> Self:
        onnx, weights, text = (archive.get(f"{precision}.{name}") for name in ("onnx", "weights", "json"))
        try:
            error, cost, labels = json.loads(text.tobytes())
            held_out = {
                part: HeldOut(archive.get(f"{precision}.{part}", "float32", 2), np.array(labels[part], str))
                for part in labels
            }
            return cls(Graph(onnx.data, weights.data), float(error), str(cost), held_out)
        except (TypeError, ValueError):
            raise Damaged(archive.path, "its graph is not described") from None

    def arrays(self, precision: str) -> dict[str, np.ndarray]:
        labels = {part: photos.labels.tolist() for part, photos in self.held_out.items()}
        text = json.dumps([self.error, self.cost, labels]).encode()
        arrays = {
            "onnx": as_array(self.graph.onnx),
            "weights": as_array(self.graph.weights),
            "json": as_array(text),
        }
        arrays |= {part: photos.vectors for part, photos in self.held_out.items()}
        return {f"{precision}.{name}": array for name, array in arrays.items()}


def exported(stored: StoredModel) -> OnnxModel:
    """The model's graph in float32."""
    if own := stored.card.own:
        return OnnxModel(stored.graph(), own.error)

    def export() -> OnnxModel:
        require_torch(stored)
        from metriclab.runs.model import load_model
        from metriclab.runs.onnx_export import to_graph

        graph, _, error = to_graph(load_model(stored))
        return OnnxModel(graph, error)

    return cached_graph(stored, "float32", export)


def cached_graph(stored: StoredModel, precision: str, make: Callable[[], OnnxModel]) -> OnnxModel:
    """What `make` gives, now or earlier. A file that is damaged, or another model's, is made again."""
    if stored.archive and f"{precision}.onnx" in stored.archive:
        return OnnxModel.read(stored.archive, precision)
    beside, header = stored.place / f"graph.{precision}", {"format": _FORMAT, "model": stored.fingerprint}
    # An index may state any fingerprint, so its path is in the key too, which keeps it from other models.
    key = f"{stored.fingerprint} {stored.place.resolve()}"
    for place in (lambda: beside, lambda: cached_file(key, precision)):
        with suppress(InputError, OSError):
            if (archive := Archive(place(), _KEY, _FORMAT)).header == header:
                return OnnxModel.read(archive, precision)
    served = make()
    try:
        write_archive(beside, _KEY, header, served.arrays(precision))
    except OSError:  # it is no folder, or a read-only one
        with unless_unwritable():
            write_archive(cached_file(key, precision), _KEY, header, served.arrays(precision))
    return served


def require_torch(stored: StoredModel) -> None:
    """Call it before importing torch."""
    if "torch" in sys.modules:
        return
    upgrade = f"`metriclab {'export' if stored.place.is_dir() else 'index'} {stored.place} --upgrade`"
    if not find_spec("torch"):
        raise InputError(
            f"This needs PyTorch, which only the full metriclab package has. To serve {stored.place} without "
            f"it, on a CPU in float32, first run {upgrade} with the full package."
        )
    if sys.platform == "darwin" and "faiss" in sys.modules:
        raise InputError(f"On macOS, PyTorch cannot be loaded beside FAISS. Run {upgrade} first.")
