"""Exact k-nearest-neighbour search. Every route gives the same sorted keys, padded with EXCLUDED."""

import sys
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks, thread_count
from metriclab.evaluation.custom_distances import CustomDistances
from metriclab.evaluation.distances import EXCLUDED, Metric, MetricDistances, PairwiseDistances
from metriclab.evaluation.task import Groups
from metriclab.range_checks import require_choice, require_count

Search = Literal["auto", "faiss", "dense", "gpu"]
Callback = Callable[[np.ndarray, np.ndarray], None]

_DENSE_KEYS = 2**25  # held at once by all threads together: 256 MB
_LISTED_KEYS = 2**20  # in one block of finished lists
_GPU_KEYS = 2**26  # 512 MB
_EXTRA_CANDIDATES = 8  # asked of FAISS beyond k, so that near-ties with the k-th neighbour are among them


def nearest(
    queries: Any, gallery: Any, k: int, metric: Metric = "cosine", *, route: Search = "auto"
) -> tuple[np.ndarray, np.ndarray]:
    """Find each query's `k` nearest gallery rows, exactly.

    Args:
        queries: An array or tensor of shape (queries, dimensions).
        gallery: The rows to search, of shape (gallery rows, dimensions). With None, each query searches the
            other queries.
        k: The number of neighbours.
        metric: "cosine" (default) or "euclidean".
        route: "auto" (default), "faiss", "dense" or "gpu". It changes the speed and never the result.

    Returns:
        The scores (cosine similarities or Euclidean distances) and the gallery's row numbers, nearest first.
        Exact ties go to the lower row. Both arrays have shape (queries, k), with fewer columns if there are
        fewer rows to find.

    Raises:
        InputError: If the dimensions differ, a value is not finite, a row is all zeros under cosine, or `k`
            is below 1.

    Examples:
        >>> from metriclab.evaluation import nearest
        >>> distances, rows = nearest([[0, 0]], [[3, 4], [0, 1], [9, 9]], k=2, metric="euclidean")
        >>> distances.tolist(), rows.tolist()
        ([[1.0, 5.0]], [[1, 0]])
    """
    k = require_count("k", k)
    require_choice("route", route, get_args(Search))
    pairwise = MetricDistances.of(queries, gallery, metric)
    k = min(k, len(pairwise.gallery) - pairwise.leave_one_out)
    scores, rows = np.empty((len(pairwise.queries), k)), np.empty((len(pairwise.queries), k), np.int64)

    def on_block(block: np.ndarray, keys: np.ndarray) -> None:
        rows[block] = keys & pairwise.row_mask
        distances = pairwise.pair_distances(block.repeat(k), rows[block].ravel())
        scores[block] = pairwise.scores(distances).reshape(keys.shape)

    if k:
        search(pairwise, Groups.of(pairwise), np.arange(len(pairwise.queries)), k, route, on_block)
    return scores, rows


def search(
    pairwise: PairwiseDistances,
    groups: Groups,
    queries: np.ndarray,
    k: int,
    route: Search,
    on_block: Callback,
) -> None:
    """Call `on_block(block, keys)` with the `k` best keys of each block of `queries`, from any thread."""
    size = len(pairwise.gallery)
    if isinstance(pairwise, CustomDistances):  # a user's function may not be thread-safe
        for part in blocks(len(queries), min(256, 4 * _LISTED_KEYS // size)):
            block = queries[part]
            on_block(block, pairwise.nearest_rows(block, groups.excludes(block[:, None]), k))
    elif not isinstance(pairwise, MetricDistances):
        _search_dense(pairwise, groups, queries, k, on_block)
    elif route == "gpu" or (route == "auto" and pairwise.gpu):
        _search_torch(pairwise, groups, queries, k, on_block, pairwise.gpu or _default_gpu())
    elif route == "faiss":
        extra = _EXTRA_CANDIDATES
        while len(queries):
            queries, extra = _search_faiss(pairwise, groups, queries, k, on_block, extra), 16 * extra
    else:
        # On macOS, FAISS's OpenMP runtime can clash with torch's.
        if route == "auto" and k <= max(128, size // 32) and sys.platform != "darwin":
            queries = _search_faiss(pairwise, groups, queries, k, on_block, _EXTRA_CANDIDATES)
        _search_dense(pairwise, groups, queries, k, on_block)


def _search_dense(
    pairwise: PairwiseDistances, groups: Groups, queries: np.ndarray, k: int, on_block: Callback
) -> None:
    """Every distance in float64. The cost depends neither on `k` nor on ties."""
    rows = np.arange(len(pairwise.gallery))

    def work(part: slice) -> None:
        block = queries[part]
        distances = pairwise.distances(block)
        for chunk in blocks(len(block), _LISTED_KEYS // 4 // len(rows)):
            keys = pairwise.keys(distances[chunk], rows)
            keys[groups.excludes(block[chunk, None])] = EXCLUDED
            keys.partition(k - 1)
            on_block(block[chunk], np.sort(keys[:, :k]))

    per_thread = -(-min(len(queries), _DENSE_KEYS // len(rows)) // thread_count())
    pairwise.in_blocks(work, blocks(len(queries), min(256, per_thread)))


def _search_faiss(
    pairwise: MetricDistances, groups: Groups, queries: np.ndarray, k: int, on_block: Callback, extra: int
) -> np.ndarray:
    """Search with FAISS and recompute near-ties. Returns the queries that need more candidates."""
    import faiss

    width = min(k + int(groups.sizes.max()) + extra, len(pairwise.gallery))
    uncertain = []
    for part in blocks(len(queries), _LISTED_KEYS // width):
        block = queries[part]
        if pairwise.metric == "cosine":
            found, rows = faiss.knn(
                pairwise.queries[block], pairwise.gallery, width, faiss.METRIC_INNER_PRODUCT
            )
            distances = np.maximum(1 - found.astype(np.float64), 0)
        else:
            found, rows = faiss.knn(pairwise.queries[block], pairwise.gallery, width, faiss.METRIC_L2)
            distances = np.maximum(found.astype(np.float64) / 2, 0)
        error_bound = np.broadcast_to(pairwise.error_bound(block[:, None], distances), distances.shape)
        close = np.diff(distances) <= 2 * error_bound[:, 1:]
        unlisted = distances[:, -1] - 2 * error_bound[:, -1]  # no row that FAISS left out is nearer than this
        query_indices, positions = np.nonzero(
            np.pad(close, [(0, 0), (1, 0)]) | np.pad(close, [(0, 0), (0, 1)])
        )
        if 16 * len(query_indices) > len(block) * len(
            pairwise.gallery
        ):  # so many that whole rows are cheaper
            distances = np.take_along_axis(pairwise.distances(block), rows, 1)
        else:
            distances[query_indices, positions] = pairwise.pair_distances(
                block[query_indices], rows[query_indices, positions]
            )
        keys = pairwise.keys(distances, rows)
        keys[groups.excludes(block[:, None], rows)] = EXCLUDED
        keys = np.sort(keys)[:, :k]
        certain = (keys[:, -1] < unlisted.view(np.int64)) | (width == len(pairwise.gallery))
        on_block(block[certain], keys[certain])
        uncertain.append(block[~certain])
    return np.concatenate(uncertain)


def _search_torch(
    pairwise: MetricDistances, groups: Groups, queries: np.ndarray, k: int, on_block: Callback, device: Any
) -> None:
    """The dense search on a device. Neither autocast nor TF32 touches float64."""
    import torch

    def to_device(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(device)

    gallery, half_norms = to_device(pairwise.gallery).double(), to_device(pairwise.gallery_half_norms)
    rows = to_device(np.arange(len(gallery)))
    groupings = [(each.queries, to_device(each.gallery)) for each in (groups, groups.camera_groups) if each]
    for part in blocks(len(queries), min(_GPU_KEYS // len(rows), 4 * _LISTED_KEYS // k)):
        block = queries[part]
        distances = to_device(-pairwise.queries[block]).double() @ gallery.T
        distances.add_(to_device(pairwise.query_half_norms[block])[:, None]).add_(half_norms).clamp_(min=0)
        keys = distances.view(torch.int64).bitwise_and_(~pairwise.row_mask).bitwise_or_(rows)
        for query_groups, gallery_groups in groupings:
            keys.masked_fill_(to_device(query_groups[block])[:, None] == gallery_groups, EXCLUDED)
        on_block(block, keys.topk(k, largest=False).values.cpu().numpy())


def _default_gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise InputError("The gpu route needs a CUDA device, and torch finds none. Use the auto route.")
    return "cuda"
