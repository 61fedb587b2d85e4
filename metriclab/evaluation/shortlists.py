"""Ranks from a shortlist of each query's nearest rows, which suits classes of tens or hundreds of rows.

The rows are shuffled, so a query's first tile is a sample of the gallery. It gives a threshold that a few
more rows than are needed will probably pass. If too few pass, the query is left to the dense search.
"""

from collections.abc import Callable

import numpy as np

from metriclab.evaluation.blocks import in_threads
from metriclab.evaluation.metrics import Hits
from metriclab.evaluation.task import Task
from metriclab.evaluation.tiles import Tiles

Callback = Callable[[np.ndarray, Hits], None]

# An entry holds its query's index in the block, a float32 distance and a row, from the highest bits down.
_QUERY_SHIFT, _DISTANCE_SHIFT = 52, 21
MAX_ROWS = 1 << _DISTANCE_SHIFT


def shortlist(task: Task, depths: np.ndarray, side: int, on_block: Callback) -> np.ndarray:
    """Rank each query whose depth is above 0, in tiles of `side` × `side`. Returns the queries done."""
    tiles, mirrored = Tiles(task.pairwise), task.pairwise.leave_one_out
    columns = _shuffled(len(task.gallery_labels), side)
    parts = columns if mirrored else _shuffled(len(depths), side)
    thresholds = np.empty(len(depths), np.float32)
    entries: list[list[np.ndarray]] = [[] for _ in parts]

    def collect(index: int, tile: np.ndarray, rows: np.ndarray, transposed: bool = False) -> None:
        threshold = thresholds[parts[index]]
        passed = np.flatnonzero(tile > (threshold if transposed else threshold[:, None]))
        down = passed // tile.shape[1]
        query_indices, positions = (down, passed - down * tile.shape[1])[:: -1 if transposed else 1]
        bits = np.maximum(tiles.max_similarity - tile.take(passed), 0).view(np.int32).astype(np.int64)
        entries[index].append(query_indices << _QUERY_SHIFT | bits << _DISTANCE_SHIFT | rows[positions])

    def begin(index: int) -> None:
        queries, rows = parts[index], columns[index % len(columns)]
        tile = tiles.similarity(queries, rows)
        expected = depths[queries] / len(columns)
        counts = (expected + 2.5 * np.sqrt(expected) + 3).astype(int) + task.groups.sizes[queries]
        most = min(int(counts.max()), len(rows))
        best = np.sort(np.partition(tile, -most)[:, -most:])
        threshold = best[np.arange(len(best)), -np.minimum(counts, most)]
        thresholds[queries] = np.where(depths[queries] > 0, threshold, np.inf)
        collect(index, tile, rows)

    def proceed(pair: tuple[int, int]) -> None:
        index, other = pair
        tile = tiles.similarity(parts[index], columns[other])
        collect(index, tile, columns[other])
        if mirrored:
            collect(other, tile, parts[index], transposed=True)

    def finish(index: int) -> np.ndarray:
        found, entries[index] = np.concatenate(entries[index]), []
        found.sort()
        done, hits = _hits_from_entries(task, tiles, parts[index], depths[parts[index]], found)
        on_block(done, hits)
        return done

    in_threads(begin, range(len(parts)))
    pairs = np.ndindex(len(parts), len(columns))
    in_threads(proceed, [(a, b) for a, b in pairs if (a < b if mirrored else a % len(columns) != b)])
    return np.concatenate(in_threads(finish, range(len(parts))))


def _shuffled(length: int, side: int) -> list[np.ndarray]:
    """Equal blocks of random rows. An even number of them divides better among threads."""
    order = np.random.default_rng(0).permutation(length)
    return [np.sort(part) for part in np.array_split(order, min(2 * -(-length // (2 * side)), length))]


def _hits_from_entries(
    task: Task, tiles: Tiles, block: np.ndarray, depths: np.ndarray, entries: np.ndarray
) -> tuple[np.ndarray, Hits]:
    """The queries of `block` whose sorted `entries` reach their depth, and their hits."""
    pairwise = task.pairwise
    entries = entries[~task.groups.excludes(block[entries >> _QUERY_SHIFT], entries & (MAX_ROWS - 1))]
    query_indices, rows = entries >> _QUERY_SHIFT, entries & (MAX_ROWS - 1)
    queries = block[query_indices]
    distances = (entries >> _DISTANCE_SHIFT & 2**31 - 1).astype(np.int32).view(np.float32).astype(np.float64)
    # A run is a chain of near-ties. Only the order of the runs is certain, and a list's last may lack rows.
    error_bound = np.broadcast_to(tiles.error_bound(queries, distances), distances.shape)
    joined = (np.diff(distances) <= 2 * error_bound[1:]) & (query_indices[1:] == query_indices[:-1])
    runs = np.append(0, (~joined).cumsum())
    bounds = query_indices.searchsorted(np.arange(len(block) + 1))
    starts, last = bounds[:-1], runs[bounds[1:] - 1]
    needed = runs.take(starts + depths - 1, mode="clip")
    done = (depths > 0) & (starts + depths < bounds[1:]) & (needed < last)

    positive = task.labels[queries] == task.gallery_labels[rows]
    mixed = np.zeros(len(runs), bool)
    mixed[runs[1:][joined & (positive[1:] != positive[:-1])]] = True
    close = np.flatnonzero(mixed[runs] & (runs <= np.where(done, needed, -1)[query_indices]))
    keys = pairwise.keys(pairwise.pair_distances(queries[close], rows[close]), rows[close])
    positive[close] = positive[close[np.lexsort((keys, runs[close]))]]

    positions = np.flatnonzero(positive)
    query_index = query_indices[positions]
    ranks = positions - starts[query_index] + 1
    within = ranks <= (depths * done)[query_index]
    return block[done], Hits(
        task.relevant[block[done]], (done.cumsum() - 1)[query_index[within]], ranks[within]
    )
