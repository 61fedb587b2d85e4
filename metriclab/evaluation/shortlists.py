"""Ranks from a shortlist of each query's nearest rows, which suits classes of tens or hundreds of rows.

The rows are shuffled, so a query's first tile is a sample of the gallery. It gives a floor that a few more
rows than are needed will probably pass. A wrong guess shows at the end, and leaves the query undone.
"""

from collections.abc import Callable

import numpy as np

from metriclab.evaluation.blocks import in_threads
from metriclab.evaluation.metrics import Hits
from metriclab.evaluation.task import Task
from metriclab.evaluation.tiles import Tiles

Keep = Callable[[np.ndarray, Hits], None]

# An entry holds its query's place in the block, a float32 distance and a row, from the highest bits down.
_OWNER, _DISTANCE = 52, 21
MOST_ROWS = 1 << _DISTANCE


def shortlist(task: Task, depths: np.ndarray, side: int, keep: Keep) -> np.ndarray:
    """Rank each query to its depth, where 0 is not at all, in tiles of `side`. Returns the queries done."""
    tiles, mirrored = Tiles(task.space), task.space.leave_one_out
    columns = _shuffled(len(task.gallery_labels), side)
    parts = columns if mirrored else _shuffled(len(depths), side)
    floors = np.empty(len(depths), np.float32)
    entries: list[list[np.ndarray]] = [[] for _ in parts]

    def collect(index: int, tile: np.ndarray, rows: np.ndarray, across: bool = False) -> None:
        floor = floors[parts[index]]
        passed = np.flatnonzero(tile > (floor if across else floor[:, None]))
        down = passed // tile.shape[1]
        owners, places = (down, passed - down * tile.shape[1])[:: -1 if across else 1]
        bits = np.maximum(tiles.ceiling - tile.take(passed), 0).view(np.int32).astype(np.int64)
        entries[index].append(owners << _OWNER | bits << _DISTANCE | rows[places])

    def begin(index: int) -> None:
        queries, rows = parts[index], columns[index % len(columns)]
        tile = tiles.closeness(queries, rows)
        expected = depths[queries] / len(columns)
        counts = (expected + 2.5 * np.sqrt(expected) + 3).astype(int) + task.groups.sizes[queries]
        most = min(int(counts.max()), len(rows))
        best = np.sort(np.partition(tile, -most)[:, -most:])
        floor = best[np.arange(len(best)), -np.minimum(counts, most)]
        floors[queries] = np.where(depths[queries] > 0, floor, np.inf)
        collect(index, tile, rows)

    def proceed(pair: tuple[int, int]) -> None:
        index, other = pair
        tile = tiles.closeness(parts[index], columns[other])
        collect(index, tile, columns[other])
        if mirrored:
            collect(other, tile, parts[index], across=True)

    def finish(index: int) -> np.ndarray:
        found, entries[index] = np.concatenate(entries[index]), []
        found.sort()
        done, hits = _read(task, tiles, parts[index], depths[parts[index]], found)
        keep(done, hits)
        return done

    in_threads(begin, range(len(parts)))
    pairs = np.ndindex(len(parts), len(columns))
    in_threads(proceed, [(a, b) for a, b in pairs if (a < b if mirrored else a % len(columns) != b)])
    return np.concatenate(in_threads(finish, range(len(parts))))


def _shuffled(length: int, side: int) -> list[np.ndarray]:
    """Equal blocks of random rows. An even number of them shares out better among threads."""
    order = np.random.default_rng(0).permutation(length)
    return [np.sort(part) for part in np.array_split(order, min(2 * -(-length // (2 * side)), length))]


def _read(
    task: Task, tiles: Tiles, block: np.ndarray, depths: np.ndarray, entries: np.ndarray
) -> tuple[np.ndarray, Hits]:
    """The queries of `block` whose sorted `entries` reach their depth, and their hits."""
    space = task.space
    entries = entries[~task.groups.hides(block[entries >> _OWNER], entries & (MOST_ROWS - 1))]
    owners, rows = entries >> _OWNER, entries & (MOST_ROWS - 1)
    queries = block[owners]
    distances = (entries >> _DISTANCE & 2**31 - 1).astype(np.int32).view(np.float32).astype(np.float64)
    # A run is a chain of near-ties. Only the order of the runs is certain, and a list's last may lack rows.
    slack = np.broadcast_to(tiles.slack(queries, distances), distances.shape)
    joined = (np.diff(distances) <= 2 * slack[1:]) & (owners[1:] == owners[:-1])
    runs = np.append(0, (~joined).cumsum())
    bounds = owners.searchsorted(np.arange(len(block) + 1))
    starts, last = bounds[:-1], runs[bounds[1:] - 1]
    needed = runs.take(starts + depths - 1, mode="clip")
    done = (depths > 0) & (starts + depths < bounds[1:]) & (needed < last)

    right = task.labels[queries] == task.gallery_labels[rows]
    mixed = np.zeros(len(runs), bool)
    mixed[runs[1:][joined & (right[1:] != right[:-1])]] = True
    close = np.flatnonzero(mixed[runs] & (runs <= np.where(done, needed, -1)[owners]))
    keys = space.keys(space.pair_distances(queries[close], rows[close]), rows[close])
    right[close] = right[close[np.lexsort((keys, runs[close]))]]

    places = np.flatnonzero(right)
    owner = owners[places]
    ranks = places - starts[owner] + 1
    within = ranks <= (depths * done)[owner]
    return block[done], Hits(task.relevant[block[done]], (done.cumsum() - 1)[owner[within]], ranks[within])
