"""Lists of nearest neighbours. Each search returns the same sorted keys, with NEVER past the last row."""

import sys
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import blocks, thread_count
from metriclab.evaluation.given import Given
from metriclab.evaluation.space import NEVER, Metric, Points, Space
from metriclab.evaluation.task import Groups
from metriclab.range_checks import require_choice, require_count

Search = Literal["auto", "faiss", "dense", "gpu"]
Keep = Callable[[np.ndarray, np.ndarray], None]

_DENSE_KEYS = 2**25  # held at once by all threads together: 256 MB
_LISTED_KEYS = 2**20  # in one block of finished lists
_GPU_KEYS = 2**26  # 512 MB
_SPARE = 8  # candidates asked of FAISS beyond those needed, so that near-ties at the end are among them


def nearest(
    queries: Any, gallery: Any, k: int, metric: Metric = "cosine", *, route: Search = "auto"
) -> tuple[np.ndarray, np.ndarray]:
    """The scores and rows of each query's `k` nearest gallery rows, nearest first.

    Scores are cosine similarities or Euclidean distances, and exact ties go to the lower row. With
    `gallery=None` each query searches the other queries. Both arrays have shape (queries, k), or fewer
    columns if there are fewer rows to find.
    """
    k = require_count("k", k)
    require_choice("route", route, get_args(Search))
    space = Space.of(queries, gallery, metric)
    k = min(k, len(space.gallery) - space.leave_one_out)
    scores, rows = np.empty((len(space.queries), k)), np.empty((len(space.queries), k), np.int64)

    def keep(block: np.ndarray, keys: np.ndarray) -> None:
        rows[block] = keys & space.row_mask
        distances = space.pair_distances(block.repeat(k), rows[block].ravel())
        scores[block] = space.scores(distances).reshape(keys.shape)

    if k:
        search(space, Groups.of(space), np.arange(len(space.queries)), k, route, keep)
    return scores, rows


def search(space: Points, groups: Groups, queries: np.ndarray, k: int, route: Search, keep: Keep) -> None:
    """Call `keep(block, keys)` with the `k` best keys of each block of `queries`, from any thread."""
    size = len(space.gallery)
    if isinstance(space, Given):  # in the caller's thread, as the caller's function may need
        for part in blocks(len(queries), min(256, 4 * _LISTED_KEYS // size)):
            block = queries[part]
            keep(block, space.nearest_rows(block, groups.hides(block[:, None]), k))
    elif not isinstance(space, Space):
        _search_dense(space, groups, queries, k, keep)
    elif route == "gpu" or (route == "auto" and space.gpu):
        _search_torch(space, groups, queries, k, keep, space.gpu or _default_gpu())
    elif route == "faiss":
        spare = _SPARE
        while len(queries):
            queries, spare = _search_faiss(space, groups, queries, k, keep, spare), 16 * spare
    else:
        # On macOS, FAISS's OpenMP runtime can clash with torch's.
        if route == "auto" and k <= max(128, size // 32) and sys.platform != "darwin":
            queries = _search_faiss(space, groups, queries, k, keep, _SPARE)
        _search_dense(space, groups, queries, k, keep)


def _search_dense(space: Points, groups: Groups, queries: np.ndarray, k: int, keep: Keep) -> None:
    """Every distance in float64. The cost depends neither on `k` nor on ties."""
    rows = np.arange(len(space.gallery))

    def work(part: slice) -> None:
        block = queries[part]
        distances = space.distances(block)
        for few in blocks(len(block), _LISTED_KEYS // 4 // len(rows)):
            keys = space.keys(distances[few], rows)
            keys[groups.hides(block[few, None])] = NEVER
            keys.partition(k - 1)
            keep(block[few], np.sort(keys[:, :k]))

    share = -(-min(len(queries), _DENSE_KEYS // len(rows)) // thread_count())
    space.in_blocks(work, blocks(len(queries), min(256, share)))


def _search_faiss(
    space: Space, groups: Groups, queries: np.ndarray, k: int, keep: Keep, spare: int
) -> np.ndarray:
    """FAISS proposes, and near-ties are measured again. Returns the queries whose ties outran the list."""
    import faiss

    width = min(k + int(groups.sizes.max()) + spare, len(space.gallery))
    unsettled = []
    for part in blocks(len(queries), _LISTED_KEYS // width):
        block = queries[part]
        if space.metric == "cosine":
            found, rows = faiss.knn(space.queries[block], space.gallery, width, faiss.METRIC_INNER_PRODUCT)
            distances = np.maximum(1 - found.astype(np.float64), 0)
        else:
            found, rows = faiss.knn(space.queries[block], space.gallery, width, faiss.METRIC_L2)
            distances = np.maximum(found.astype(np.float64) / 2, 0)
        slack = np.broadcast_to(space.slack(block[:, None], distances), distances.shape)
        close = np.diff(distances) <= 2 * slack[:, 1:]
        unlisted = distances[:, -1] - 2 * slack[:, -1]  # no row that FAISS left out is nearer than this
        owners, places = np.nonzero(np.pad(close, [(0, 0), (1, 0)]) | np.pad(close, [(0, 0), (0, 1)]))
        if 16 * len(owners) > len(block) * len(space.gallery):  # so many that whole rows are cheaper
            distances = np.take_along_axis(space.distances(block), rows, 1)
        else:
            distances[owners, places] = space.pair_distances(block[owners], rows[owners, places])
        keys = space.keys(distances, rows)
        keys[groups.hides(block[:, None], rows)] = NEVER
        keys = np.sort(keys)[:, :k]
        settled = (keys[:, -1] < unlisted.view(np.int64)) | (width == len(space.gallery))
        keep(block[settled], keys[settled])
        unsettled.append(block[~settled])
    return np.concatenate(unsettled)


def _search_torch(space: Space, groups: Groups, queries: np.ndarray, k: int, keep: Keep, device: Any) -> None:
    """The dense search on a device. Neither autocast nor TF32 touches float64."""
    import torch

    def send(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(device)

    gallery, halves = send(space.gallery).double(), send(space.gallery_halves)
    rows = send(np.arange(len(gallery)))
    groupings = [(each.queries, send(each.gallery)) for each in (groups, groups.views) if each]
    for part in blocks(len(queries), min(_GPU_KEYS // len(rows), 4 * _LISTED_KEYS // k)):
        block = queries[part]
        distances = send(-space.queries[block]).double() @ gallery.T
        distances.add_(send(space.query_halves[block])[:, None]).add_(halves).clamp_(min=0)
        keys = distances.view(torch.int64).bitwise_and_(~space.row_mask).bitwise_or_(rows)
        for ours, theirs in groupings:
            keys.masked_fill_(send(ours[block])[:, None] == theirs, NEVER)
        keep(block, keys.topk(k, largest=False).values.cpu().numpy())


def _default_gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise InputError("The gpu route needs a CUDA device, and torch finds none. Use the auto route.")
    return "cuda"
