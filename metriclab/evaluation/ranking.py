"""Finds the ranks of every query's right answers, by the fastest route. All routes give the same ranks."""

from typing import Literal

import numpy as np

from metriclab.evaluation.blocks import blocks, in_threads
from metriclab.evaluation.metrics import Hits
from metriclab.evaluation.neighbours import Search, search
from metriclab.evaluation.shortlists import MOST_ROWS, Keep, shortlist
from metriclab.evaluation.space import NEVER, Space
from metriclab.evaluation.tally import Tally, measure_bars
from metriclab.evaluation.task import Task
from metriclab.evaluation.tiles import Tiles

Route = Literal[Search, "tiled"]

_TILE = 1200  # not a power of two, whose columns would collide in the cache
_TILED_FROM = 2000**2  # pairs
_HELD_BARS = 2**24  # 200 MB
_LISTED_DEPTHS = 1_500_000  # about 30 MB


def rank(task: Task, depth: int, route: Route, keep: Keep) -> None:
    """Call `keep(queries, hits)`, from any thread, until each query with a right answer has been given.

    The hits cover at least the top `depth` and the top R.
    """
    space = task.space
    depths = np.where(task.relevant > 0, np.maximum(task.relevant, min(depth, len(space.gallery))), 0)
    large = len(space.queries) * len(space.gallery) >= _TILED_FROM
    if not isinstance(space, Space):
        route = "dense"
    elif route == "tiled" or (route == "auto" and large and not space.gpu):
        listing = _worth_listing(depths, len(space.gallery))
        depths[shortlist(task, depths, _TILE, keep) if listing else _count_in_tiles(task, depths, keep)] = 0
        route = "dense"

    def keep_lists(queries: np.ndarray, keys: np.ndarray) -> None:
        labels = task.gallery_labels.take(keys & space.row_mask, mode="clip")
        right = np.flatnonzero((labels == task.labels[queries, None]) & (keys != NEVER))
        owner = right // keys.shape[1]
        keep(queries, Hits(task.relevant[queries], owner, right - owner * keys.shape[1] + 1))

    if depths.any():
        search(space, task.groups, np.flatnonzero(depths), int(depths.max()), route, keep_lists)


def _worth_listing(depths: np.ndarray, size: int) -> bool:
    """Whether one tile samples enough of each query's nearest rows, and the lists stay short."""
    short = depths.max() <= size // 16 and depths.sum() <= _LISTED_DEPTHS
    return short and depths.mean() * _TILE >= 2 * size and size <= MOST_ROWS


def _worth_counting(relevant: np.ndarray, depths: np.ndarray, size: int) -> np.ndarray:
    """For each query: whether counting is likely to beat sorting its whole row of distances."""
    light = relevant <= min(size // 16, 2000)  # every tile revisits the bars
    # Deep in the ranking only the worst bar discards rows, and the worst of many discards few.
    return light & ((depths <= size // 8) | (relevant <= 16))


def _count_in_tiles(task: Task, depths: np.ndarray, keep: Keep) -> np.ndarray:
    """Stream float32 tiles past the tallies. Returns the queries done: not those in huge classes or ties."""
    tiles, size = Tiles(task.space), len(task.space.gallery)
    depths = np.where(_worth_counting(task.relevant, depths, size), depths, 0)
    queries, lengths = np.arange(len(depths)), np.where(depths > 0, task.relevant, 0) + 1
    parts, columns = list(blocks(len(depths), _TILE)), list(blocks(size, _TILE))

    def begin(index: int, bars: np.ndarray) -> Tally:
        part = parts[index]
        tally = Tally(task, tiles, part, depths[part], lengths[part], bars)
        if tally.depths.any():
            first = columns[index % len(columns)]  # in sorted data, the likeliest to hold near rows
            tile = tiles.closeness(tally.part, first)
            tally.open_with(tile)
            tally.add(tile, first.start)
        return tally

    def finish(tally: Tally) -> np.ndarray:
        done, hits = tally.result()
        keep(done, hits)
        return done

    def one_way(index: int) -> np.ndarray:
        tally = begin(index, measure_bars(task, queries[parts[index]], lengths[parts[index]]))
        for other, rows in enumerate(columns):
            if other != index % len(columns) and tally.depths.any():
                tally.add(tiles.closeness(tally.part, rows), rows.start)
        return finish(tally)

    def both_ways(index: int) -> None:
        ours = tallies[index]
        for theirs in tallies[index + 1 :]:
            if ours.depths.any() or theirs.depths.any():
                tile = tiles.closeness(ours.part, theirs.part)
                ours.add(tile, theirs.part.start)
                theirs.add(tile, ours.part.start, mirrored=True)

    if not task.space.leave_one_out or lengths.sum() > _HELD_BARS:
        return np.concatenate(in_threads(one_way, range(len(parts))))
    bars = np.split(measure_bars(task, queries, lengths), lengths.cumsum()[_TILE - 1 :: _TILE])
    tallies = in_threads(lambda index: begin(index, bars[index]), range(len(parts)))
    in_threads(both_ways, range(len(parts)))
    return np.concatenate(in_threads(finish, tallies))
