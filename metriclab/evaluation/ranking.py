"""Finds the ranks of every query's positives, by the fastest route. All routes give the same ranks."""

from typing import Literal

import numpy as np

from metriclab.evaluation.blocks import blocks, in_threads
from metriclab.evaluation.distances import EXCLUDED, MetricDistances
from metriclab.evaluation.metrics import Hits
from metriclab.evaluation.neighbours import Search, search
from metriclab.evaluation.rank_counting import RankCounter, sorted_positive_keys
from metriclab.evaluation.shortlists import MAX_ROWS, Callback, shortlist
from metriclab.evaluation.task import Task
from metriclab.evaluation.tiles import Tiles

Route = Literal[Search, "tiled"]

_TILE = 1200  # not a power of two, whose columns would collide in the cache
_MIN_TILED_PAIRS = 2000**2
_MAX_POSITIVE_KEYS = 2**24  # 200 MB
_LISTED_DEPTHS = 1_500_000  # about 30 MB


def rank(task: Task, depth: int, route: Route, on_block: Callback) -> None:
    """Call `on_block(queries, hits)`, from any thread, for blocks of all queries that have a positive.

    The hits cover at least the top `depth` and the top R.
    """
    pairwise = task.pairwise
    depths = np.where(task.relevant > 0, np.maximum(task.relevant, min(depth, len(pairwise.gallery))), 0)
    large = len(pairwise.queries) * len(pairwise.gallery) >= _MIN_TILED_PAIRS
    if not isinstance(pairwise, MetricDistances):
        route = "dense"
    elif route == "tiled" or (route == "auto" and large and not pairwise.gpu):
        if _worth_shortlisting(depths, len(pairwise.gallery)):
            done = shortlist(task, depths, _TILE, on_block)
        else:
            done = _count_in_tiles(task, depths, on_block)
        depths[done], route = 0, "dense"

    def on_neighbours(queries: np.ndarray, keys: np.ndarray) -> None:
        labels = task.gallery_labels.take(keys & pairwise.row_mask, mode="clip")
        positives = np.flatnonzero((labels == task.labels[queries, None]) & (keys != EXCLUDED))
        query_index = positives // keys.shape[1]
        ranks = positives - query_index * keys.shape[1] + 1
        on_block(queries, Hits(task.relevant[queries], query_index, ranks))

    if depths.any():
        search(pairwise, task.groups, np.flatnonzero(depths), int(depths.max()), route, on_neighbours)


def _worth_shortlisting(depths: np.ndarray, size: int) -> bool:
    """Whether one tile samples enough of each query's nearest rows, and the lists stay short."""
    short = depths.max() <= size // 16 and depths.sum() <= _LISTED_DEPTHS
    return short and depths.mean() * _TILE >= 2 * size and size <= MAX_ROWS


def _worth_counting(relevant: np.ndarray, depths: np.ndarray, size: int) -> np.ndarray:
    """For each query: whether counting is likely to beat sorting its whole row of distances."""
    light = relevant <= min(size // 16, 2000)  # every tile revisits the positives
    # Deep in the ranking only the worst positive discards rows, and the worst of many discards few.
    return light & ((depths <= size // 8) | (relevant <= 16))


def _count_in_tiles(task: Task, depths: np.ndarray, on_block: Callback) -> np.ndarray:
    """Count ranks in float32 tiles. Returns the queries done, which omit huge classes and heavy ties."""
    tiles, size = Tiles(task.pairwise), len(task.pairwise.gallery)
    depths = np.where(_worth_counting(task.relevant, depths, size), depths, 0)
    queries, lengths = np.arange(len(depths)), np.where(depths > 0, task.relevant, 0) + 1
    parts, columns = list(blocks(len(depths), _TILE)), list(blocks(size, _TILE))

    def begin(index: int, positive_keys: np.ndarray) -> RankCounter:
        part = parts[index]
        counter = RankCounter(task, tiles, part, depths[part], lengths[part], positive_keys)
        if counter.depths.any():
            first = columns[index % len(columns)]  # in sorted data, the likeliest to hold near rows
            tile = tiles.similarity(counter.part, first)
            counter.initialise_thresholds(tile)
            counter.add(tile, first.start)
        return counter

    def finish(counter: RankCounter) -> np.ndarray:
        done, hits = counter.result()
        on_block(done, hits)
        return done

    def one_way(index: int) -> np.ndarray:
        counter = begin(index, sorted_positive_keys(task, queries[parts[index]], lengths[parts[index]]))
        for other, rows in enumerate(columns):
            if other != index % len(columns) and counter.depths.any():
                counter.add(tiles.similarity(counter.part, rows), rows.start)
        return finish(counter)

    def both_ways(index: int) -> None:
        counter = counters[index]
        for other_counter in counters[index + 1 :]:
            if counter.depths.any() or other_counter.depths.any():
                tile = tiles.similarity(counter.part, other_counter.part)
                counter.add(tile, other_counter.part.start)
                other_counter.add(tile, counter.part.start, mirrored=True)

    if not task.pairwise.leave_one_out or lengths.sum() > _MAX_POSITIVE_KEYS:
        return np.concatenate(in_threads(one_way, range(len(parts))))
    positive_keys = np.split(
        sorted_positive_keys(task, queries, lengths), lengths.cumsum()[_TILE - 1 :: _TILE]
    )
    counters = in_threads(lambda index: begin(index, positive_keys[index]), range(len(parts)))
    in_threads(both_ways, range(len(parts)))
    return np.concatenate(in_threads(finish, counters))
