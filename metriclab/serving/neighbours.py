"""Nearest-neighbour search: exact by NumPy or, in a large gallery, approximate by FAISS's IVF index."""

import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks
from metriclab.serving.codes import Codec

NEIGHBOURS = 10
Neighbours = tuple[np.ndarray, np.ndarray]  # each query's similarities and rows, best first
_PRODUCTS = 2**25  # held at once


def exact_search(queries: np.ndarray, vectors: np.ndarray, k: int) -> Neighbours:
    """The `k` nearest, exactly. Ties go to the earlier row, whatever other queries there are."""
    k, slack = min(k, len(vectors)), (vectors.shape[1] + 16) * 2.0**-23  # above float32's error
    scores, rows = np.empty((len(queries), k)), np.empty((len(queries), k), np.int64)
    for part in blocks(len(queries) if k else 0, max(_PRODUCTS // max(len(vectors), 1), 64)):
        # Waking BLAS's threads takes longer than a lone query does in a small gallery.
        lone = len(queries) == 1 and vectors.size < 2**21
        products = np.vecdot(vectors, queries)[None] if lone else queries[part] @ vectors.T
        for at, rough in enumerate(products, part.start):
            (near,) = (rough >= np.partition(rough, -k)[-k] - slack).nonzero()
            if len(near) < k:
                raise InputError("The index holds vectors that are not numbers. Build it again.")
            exact = np.vecdot(vectors[near], queries[at], dtype=np.float64)
            best = (-exact).argsort(kind="stable")[:k]
            scores[at], rows[at] = exact[best], near[best]
    return scores, rows


def exclude_self(found: Neighbours, own: np.ndarray) -> Neighbours:
    """Lists that are one shorter, and lack each query's `own` row. A copy may have come before it."""
    order = (found[1] == own[:, None]).argsort(axis=1, kind="stable")[:, :-1]
    return np.take_along_axis(found[0], order, 1), np.take_along_axis(found[1], order, 1)


def neighbours_within(queries: np.ndarray, gallery: np.ndarray, k: int) -> np.ndarray:
    """The rows nearest to each query, which is the gallery's row of the same number."""
    return exclude_self(exact_search(queries, gallery, k + 1), np.arange(len(queries)))[1]


@dataclass(frozen=True, eq=False)
class FlatIndex:
    """All the codes in one array."""

    codec: Codec
    stored: np.ndarray
    verify: Callable[[], None] = lambda: None
    recall = None

    def __len__(self) -> int:
        return len(self.stored)

    @cached_property
    def codes(self) -> np.ndarray:
        self.verify()
        return self.stored

    @cached_property
    def vectors(self) -> np.ndarray:
        return self.codec.decode(self.codes)

    def search(self, queries: np.ndarray, k: int, exact: bool = True) -> Neighbours:
        return exact_search(queries, self.vectors, k)


@dataclass(frozen=True, eq=False)
class IVFIndex:
    """An inverted file (IVF): a list of codes for each k-means cluster, which FAISS searches in place."""

    codec: Codec
    lists: np.ndarray  # `lists_header`, and then each list's codes and row numbers
    starts: np.ndarray  # the first row of each list, and then the number of rows
    centroids: np.ndarray
    probes: int  # lists that a query scans: FAISS's nprobe
    recall: float  # of the 10 nearest, as measured
    verify: Callable[[int, int], None] = lambda start, stop: None  # takes a range of the lists' bytes

    def __post_init__(self) -> None:
        # FAISS then reads nothing of an untrusted file but numbers known to be in range.
        header = lists_header(self.starts, self.codec)
        if not (
            self.centroids.shape == (len(self.starts) - 1, self.codec.dim)
            and 0 < self.probes <= len(self.centroids)
            and self.starts[0] == 0 <= np.diff(self.starts).min()
            and self.starts.min() == 0
            and len(self.lists) == len(header) + len(self) * (self.codec.size + 8)
            and self.lists[: len(header)].tobytes() == header
            and np.isfinite(self.centroids).all()
        ):
            raise ValueError("The inverted lists do not fit each other.")

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def codes(self) -> np.ndarray:
        self.verify(0, len(self.lists))
        size, spans = self.codec.size, zip(self._offsets, np.diff(self.starts).tolist(), strict=False)
        parts = [self.lists[start : start + count * size] for start, count in spans]
        return np.concatenate(parts).reshape(-1, size).view(self.codec.dtype)

    @cached_property
    def vectors(self) -> np.ndarray:
        return self.codec.decode(self.codes)

    def search(self, queries: np.ndarray, k: int, exact: bool = False) -> Neighbours:
        if exact or not can_use_faiss() or not len(queries):
            return exact_search(queries, self.vectors, k)
        quantizer, index = self._faiss
        probed, k = quantizer.search(queries, self.probes)[1], min(k, len(self))
        for number in probed[self._unverified[probed]].tolist():
            if self._unverified[number]:
                self.verify(*self._offsets[number : number + 2])
                self._unverified[number] = False
        unused = np.zeros(probed.shape, np.float32)  # the centroids' similarities, which only residuals need
        if self.codec.codes == "binary":
            distances, rows = index.search_preassigned(np.packbits(queries > 0, axis=1), k, probed, unused)
            scores = 1 - distances * (2 / self.codec.dim)
        else:
            scores, rows = index.search_preassigned(queries, k, probed, unused)
        if rows.min() < 0 or rows.max() >= len(self):  # the probed lists held too few
            short = ((rows < 0) | (rows >= len(self))).any(axis=1)
            scores[short], rows[short] = exact_search(queries[short], self.vectors, k)
        if (scores[:, 1:] == scores[:, :-1]).any():
            rows = np.take_along_axis(rows, np.lexsort((rows, -scores)), 1)
        return scores, rows

    @cached_property
    def _offsets(self) -> list[int]:
        return (len(self.lists) - (len(self) - self.starts) * (self.codec.size + 8)).tolist()

    @cached_property
    def _unverified(self) -> np.ndarray:
        return np.ones(len(self.centroids), bool)

    @cached_property
    def _faiss(self) -> tuple[Any, Any]:
        faiss: Any = import_module("faiss")  # whose type stubs lack some of what is used here
        (count, dim), metric = self.centroids.shape, faiss.METRIC_INNER_PRODUCT
        quantizer = faiss.IndexFlatIP(dim)
        quantizer.add(self.centroids)
        if self.codec.codes == "binary":
            index = faiss.IndexBinaryIVF(faiss.IndexBinaryFlat(dim), dim, count)
        elif self.codec.codes == "int8":
            kind = faiss.ScalarQuantizer.QT_8bit_uniform
            index = faiss.IndexIVFScalarQuantizer(quantizer, dim, count, kind, metric, False)
            faiss.copy_array_to_vector(np.array([-1, 2], np.float32), index.sq.trained)  # start and span
        else:
            index = faiss.IndexIVFFlat(quantizer, dim, count, metric)
        if self.codec.codes != "binary":
            index.parallel_mode = 1  # all cores work on each query
        lists = faiss.read_InvertedLists(faiss.ZeroCopyIOReader(faiss.swig_ptr(self.lists), len(self.lists)))
        index.replace_invlists(lists, True)
        lists.this.disown()
        index.nprobe, index.ntotal, index.is_trained = self.probes, len(self), True
        return quantizer, index


def can_use_faiss() -> bool:
    """On macOS, FAISS and torch each bring an OpenMP runtime, and a process that loads both aborts."""
    return sys.platform != "darwin" or "torch" not in sys.modules or "faiss" in sys.modules


def lists_header(starts: np.ndarray, codec: Codec) -> bytes:
    count = len(starts) - 1
    return struct.pack("<4sQQ4sQ", b"ilar", count, codec.size, b"full", count) + np.diff(starts).tobytes()


def as_lists(codes: np.ndarray, order: np.ndarray, starts: np.ndarray, codec: Codec) -> np.ndarray:
    """The `lists` of an `IVFIndex` whose rows are `codes[order]`."""
    content = bytearray(lists_header(starts, codec))
    for start, stop in pairwise(starts.tolist()):
        content += codes[order[start:stop]].tobytes() + np.arange(start, stop, dtype=np.int64).tobytes()
    return np.frombuffer(content, np.uint8)
