"""Lists of nearest neighbours. Each search returns the same sorted keys, with NEVER past the last row."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from metriclab.evaluation.blocks import blocks, in_threads, thread_count
from metriclab.evaluation.inputs import require_choice, require_count
from metriclab.evaluation.space import NEVER, Metric, Space
from metriclab.evaluation.task import Groups

Search = Literal["auto", "faiss", "dense", "gpu"]
Result = TypeVar("Result")

_DENSE_KEYS = 2**25  # held at once by all threads together: 256 MB
_LISTED_KEYS = 2**20  # in one block of finished lists
_SPARE = 8  # candidates asked of FAISS beyond those needed, so that near-ties at the end are among them


def nearest(
    queries: Any, gallery: Any, k: int, metric: Metric = "cosine", *, route: Search = "auto"
) -> tuple[np.ndarray, np.ndarray]:
    """The scores and rows of each query's `k` nearest gallery rows, nearest first.

    Scores are cosine similarities or Euclidean distances, and exact ties go to the lower row. With
    `gallery=None` each query searches the other queries. Both arrays have shape (queries, k), or fewer
    columns if there are fewer rows to find.
    """
    require_count("k", k, 1)
    require_choice("route", route, get_args(Search))
    space = Space.of(queries, gallery, metric)
    k = min(int(k), len(space.gallery) - space.leave_one_out)
    scores, rows = np.empty((len(space.queries), k)), np.empty((len(space.queries), k), np.int64)

    def keep(block: np.ndarray, keys: np.ndarray) -> None:
        rows[block] = keys & space.row_mask
        distances = space.pair_distances(block.repeat(k), rows[block].ravel())
        scores[block] = space.scores(distances).reshape(keys.shape)

    if k:
        search(space, Groups.of(space), np.arange(len(space.queries)), k, route, keep)
    return scores, rows


def search(
    space: Space,
    groups: Groups,
    queries: np.ndarray,
    k: int,
    route: Search,
    keep: Callable[[np.ndarray, np.ndarray], None],
) -> None:
    """Call `keep(block, keys)` with the `k` best keys of each block of `queries`, from any thread."""
    if route == "auto":
        route = "gpu" if space.gpu else "faiss" if 8 * k < len(space.gallery) else "dense"
    if route == "faiss":
        queries = _search_faiss(space, groups, queries, k, keep)
    _search_dense(space, groups, queries, k, keep)


def _search_dense(
    space: Space, groups: Groups, queries: np.ndarray, k: int, keep: Callable[[np.ndarray, np.ndarray], None]
) -> None:
    """Every distance in float64. The cost depends neither on `k` nor on ties."""
    rows = np.arange(len(space.gallery))

    def work(part: slice) -> None:
        block = queries[part]
        distances = space.distances(block)
        for few in blocks(len(block), _LISTED_KEYS // 4 // len(rows)):
            keys = space.keys(distances[few], rows)
            keys[groups.queries[block[few], None] == groups.gallery] = NEVER
            keys.partition(k - 1)
            keep(block[few], np.sort(keys[:, :k]))

    in_threads(work, blocks(len(queries), min(256, _DENSE_KEYS // thread_count() // len(rows))))


def _search_faiss(
    space: Space, groups: Groups, queries: np.ndarray, k: int, keep: Callable[[np.ndarray, np.ndarray], None]
) -> np.ndarray:
    """FAISS proposes, and near-ties are measured again. Returns the queries whose ties outran the list."""
    import faiss

    width = min(k + int(groups.sizes().max()) + _SPARE, len(space.gallery))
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
        distances[owners, places] = space.pair_distances(block[owners], rows[owners, places])
        keys = space.keys(distances, rows)
        keys[groups.queries[block, None] == groups.gallery[rows]] = NEVER
        keys = np.sort(keys)[:, :k]
        settled = (keys[:, -1] < unlisted.view(np.int64)) | (width == len(space.gallery))
        keep(block[settled], keys[settled])
        unsettled.append(block[~settled])
    return np.concatenate(unsettled)
