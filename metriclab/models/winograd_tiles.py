"""Compiled loops that take images into Winograd's tiles and back, one strip (a row of tiles) at a time.

Images are N × H × W × C, and tiles are places × tiles × C. A transform is a tuple of rows, so that its size
is known when it is compiled. The loops work on flat arrays, in runs that are long enough for vector
instructions. Each takes its shard of the rows, so that as many threads as PyTorch has can work at once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import config, njit, prange, set_num_threads, threading_layer

from metriclab.compiling import compiled

Transform = tuple[tuple[np.float32, ...], ...]


def to_tiles(images: np.ndarray, transform: Transform, tiles: np.ndarray) -> None:
    _run_sharded(_to_tiles, _all_to_tiles, images, transform, tiles)


def from_tiles(tiles: np.ndarray, transform: Transform, bias: np.ndarray, images: np.ndarray) -> None:
    _run_sharded(_from_tiles, _all_from_tiles, tiles, transform, bias, images)


def _run_sharded(one_shard: Callable, all_shards: Callable, *arguments: Any) -> None:
    threads = torch.get_num_threads()
    if threads > 1:
        set_num_threads(min(threads, config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        if torch.get_num_threads() != threads:  # numba, as it starts, resets the OpenMP that they share
            torch.set_num_threads(threads)
    # Threads other than OpenMP's would gain nothing: PyTorch's keep the cores busy while they wait.
    if threads > 1 and threading_layer() == "omp":
        all_shards(*arguments, threads)
    else:
        one_shard(*arguments, 0, 1)


# Without numba's runtime, a call counts no references to the arrays.
@njit(fastmath={"contract"}, forceinline=True, _nrt=False)  # type: ignore[call-overload]
def _mix(out: Any, to: int, weights: Any, source: Any, start: int, step: int, length: int, plus: Any) -> None:
    """A run of `out` becomes the weighted sum of runs of `source` that lie `step` apart, and `plus`."""
    for i in range(np.uint64(length)):  # unsigned, or each index would be checked for being negative
        total = np.float32(0) if plus is None else plus[i]
        for j in range(len(weights)):
            total += weights[j] * source[np.uint64(start + j * step) + i]
        out[np.uint64(to) + i] = total


@compiled(fastmath={"contract"})
def _to_tiles(
    images: np.ndarray, transform: Transform, tiles: np.ndarray, shard: int, num_shards: int
) -> None:
    count, height, width, channels = images.shape
    size, source, out = len(transform), images.reshape(-1), tiles.reshape(-1)
    side, place = size - 2, tiles.shape[1] * channels
    down, across = -(-height // side), -(-width // side)
    row, padded = width * channels, (across * side + 2) * channels
    edge, line = np.zeros(size * row, np.float32), np.zeros(padded, np.float32)
    for strip in range(count * down * shard // num_shards, count * down * (shard + 1) // num_shards):
        top = strip % down * side - 1
        rows, start = source, (strip // down * height + top) * row
        if top < 0 or top + size > height:
            for i in range(size):
                inside = 0 <= top + i < height  # a row outside is 0 times one inside
                _mix(
                    edge,
                    i * row,
                    (np.float32(inside),),
                    source,
                    start + (i if inside else 1) * row,
                    0,
                    row,
                    None,
                )
            rows, start = edge, 0
        for a in range(size):
            _mix(line, channels, transform[a], rows, start, row, row, None)
            for b in range(size):
                weights, to = transform[b], (a * size + b) * place + strip * across * channels
                for x in range(across):
                    _mix(out, to + x * channels, weights, line, x * side * channels, channels, channels, None)


@compiled(fastmath={"contract"})
def _from_tiles(
    tiles: np.ndarray, transform: Transform, bias: np.ndarray, images: np.ndarray, shard: int, num_shards: int
) -> None:
    count, height, width, channels = images.shape
    side, source, out = len(transform), tiles.reshape(-1), images.reshape(-1)
    size, place = side + 2, tiles.shape[1] * channels
    down, run = -(-height // side), -(-width // side) * channels
    lines = np.empty(side * size * run, np.float32)
    for strip in range(count * down * shard // num_shards, count * down * (shard + 1) // num_shards):
        top = strip % down * side
        rows = min(side, height - top)
        for b in range(size):
            for y in range(rows):
                start = b * place + strip * run
                _mix(lines, (y * size + b) * run, transform[y], source, start, size * place, run, None)
        for y in range(rows):
            to = (strip // down * height + top + y) * width * channels
            for x in range(width):
                start = y * size * run + x // side * channels
                _mix(out, to + x * channels, transform[x % side], lines, start, run, channels, bias)


@compiled(fastmath={"contract"}, parallel=True)
def _all_to_tiles(images: np.ndarray, transform: Transform, tiles: np.ndarray, num_shards: int) -> None:
    copies = [transform] * num_shards  # a parallel loop cannot be handed a tuple of tuples
    for shard in prange(num_shards):
        _to_tiles(images, copies[shard], tiles, np.int64(shard), num_shards)


@compiled(fastmath={"contract"}, parallel=True)
def _all_from_tiles(
    tiles: np.ndarray, transform: Transform, bias: np.ndarray, images: np.ndarray, num_shards: int
) -> None:
    copies = [transform] * num_shards
    for shard in prange(num_shards):
        _from_tiles(tiles, copies[shard], bias, images, np.int64(shard), num_shards)
