"""A model as an ONNX graph, and how ONNX Runtime runs it."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it on import

WEIGHTS_FILE = "graph.weights"
_LARGE = 50 * 2**20  # bytes of weights that a lone query is not worth a second copy of


@dataclass(frozen=True, eq=False)
class Graph:
    """From any number of inputs to their unit embeddings. Threads may share one."""

    onnx: bytes | memoryview  # whose large tensors lie in the file WEIGHTS_FILE
    weights: bytes | memoryview  # that file

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """The embeddings of one batch, on all cores."""
        return _run(self._multithreaded, batch)

    def map(
        self, load: Callable[[slice], np.ndarray], count: int, size: int
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Each batch of `size` among `count` inputs, with its embeddings.

        Each thread takes whole batches from file to output, so no core waits for another or for Pillow.
        """
        parts, threads = list(blocks(count, size)), _cores()
        if len(parts) < 2 * threads:
            yield from ((part, self(load(part))) for part in parts)
            return
        session, pool = self._single_threaded, ThreadPoolExecutor(threads)
        try:
            for some in blocks(len(parts), 1024):
                yield from pool.map(lambda part: (part, _run(session, load(part))), parts[some])
        finally:
            pool.shutdown(cancel_futures=True)

    @cached_property
    def _multithreaded(self) -> Any:
        return self._session(min(_cores(), 8), packed=len(self.weights) < _LARGE)

    @cached_property
    def _single_threaded(self) -> Any:
        return self._session(1, packed=True)

    def _session(self, threads: int, packed: bool) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        for name, value in {
            "model_external_initializers_file_folder_path": os.devnull,  # so that a graph can read no file
            "use_external_initializer_file_buffers_directly": "1",
            "disable_prepacking": str(int(not packed)),
            "force_spinning_stop": "1",
        }.items():
            options.add_session_config_entry(f"session.{name}", value)
        if len(weights := np.frombuffer(self.weights, np.uint8)):
            options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [weights], [len(weights)])
        try:
            return onnxruntime.InferenceSession(bytes(self.onnx), options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise InputError(f"ONNX Runtime cannot load the model's graph: {_cause(error)}") from None


def as_batch(pixels: list[np.ndarray]) -> np.ndarray:
    """Preprocessed photos as a graph takes them."""
    return np.divide(np.stack(pixels).transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")


def _cores() -> int:
    """As many as OMP_NUM_THREADS says, which torch and FAISS follow too, or else all that may be used."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run(session: Any, batch: np.ndarray) -> np.ndarray:
    try:
        return session.run(None, {session.get_inputs()[0].name: batch})[0]
    except Exception as error:
        raise InputError(f"The model cannot take these inputs: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
