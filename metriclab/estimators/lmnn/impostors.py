"""The full search for impostors: pairs of different classes where one lies within the other's radius."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from metriclab.compiling import compiled
from metriclab.estimators.workers import Workers, blocks

TILE_ROWS, TILE_COLUMNS = 256, 256
# At most this many pairs are kept for each row, plus an allowance under which small data keeps them all.
PAIRS_PER_ROW, PAIRS_ALLOWANCE = 160, 4_000_000
# Bounds the rounding of a float32 |a|² + |b|² − 2ab, as a fraction of |a|² + |b|².
ROUNDING = 4e-6


@dataclass(frozen=True)
class Pairs:
    """Unordered pairs of rows. One with a `weight` above 1 is a sample that stands for so many."""

    first: np.ndarray
    second: np.ndarray
    weight: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, which: slice | np.ndarray) -> "Pairs":
        return Pairs(self.first[which], self.second[which], self.weight[which])

    @staticmethod
    def join(parts: list["Pairs"]) -> "Pairs":
        columns = zip(*((part.first, part.second, part.weight) for part in parts), strict=True)
        return Pairs(*map(np.concatenate, columns))


class ImpostorSearch:
    """Finds the pairs (i, l) of different classes with a squared distance under radius[i] or radius[l].

    Rows are sorted by class, so a row meets only the classes after its own: under half of the matrix.
    """

    def __init__(self, points: np.ndarray, class_ends: np.ndarray, radius: np.ndarray) -> None:
        self.points = np.ascontiguousarray(points, np.float32)
        self.class_ends = class_ends
        # |a|² + |b|² − 2ab < radius, rearranged to compare the bare product ab.
        self.half_norms = np.einsum("ij,ij->i", self.points, self.points) * np.float32((1 - ROUNDING) / 2)
        self.half_radius = (radius / 2).astype(np.float32)
        self.blocks = blocks(len(points), TILE_ROWS)

    def stream(self, rows: slice, capacity: int = 4 * TILE_ROWS * TILE_COLUMNS) -> Iterator[Pairs]:
        """Every pair that starts in `rows`, a bounded batch at a time."""
        column = int(self.class_ends[rows.start])
        while True:
            first, second = np.empty((2, capacity), np.int32)
            column, found = _scan(
                self.points,
                self.half_norms,
                self.half_radius,
                self.class_ends,
                rows.start,
                rows.stop,
                column,
                first,
                second,
            )
            yield Pairs(first[:found].copy(), second[:found].copy(), np.ones(found, np.float32))
            if column >= len(self.points):
                return

    def collect(self, seed: int, workers: Workers) -> Pairs:
        """Every pair, or in a block that has too many a weighted sample, so that memory stays linear in N."""
        limit = TILE_ROWS * PAIRS_PER_ROW + PAIRS_ALLOWANCE // len(self.blocks)

        def collect_block(rows: slice) -> Pairs:
            batches = self.stream(rows)
            kept, stride = next(batches), 1
            while True:
                while len(kept) > limit:
                    stride *= 2
                    kept = _sample(kept, stride, seed)
                if (batch := next(batches, None)) is None:
                    return kept
                kept = Pairs.join([kept, _sample(batch, stride, seed)])

        return Pairs.join(workers.each(collect_block, self.blocks))


def _sample(pairs: Pairs, stride: int, seed: int) -> Pairs:
    """One pair in `stride`, chosen by a hash (SplitMix64's), so that every search picks the same ones."""
    key = (pairs.first.astype(np.uint64) << 32 | pairs.second.astype(np.uint64)) + np.uint64(seed)
    key = (key ^ key >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ key >> 27) * np.uint64(0x94D049BB133111EB)
    chosen = pairs[key >> 32 < 2**32 // stride]
    return Pairs(chosen.first, chosen.second, np.full(len(chosen), stride, np.float32))


@compiled(fastmath=True)
def _scan(
    points: np.ndarray,
    half_norms: np.ndarray,
    half_radius: np.ndarray,
    class_ends: np.ndarray,
    start: int,
    stop: int,
    column: int,
    first: np.ndarray,
    second: np.ndarray,
) -> tuple[int, int]:
    """Fill `first` and `second` while a whole tile fits. Returns the next column and the count."""
    found = 0
    tile = np.empty((stop - start) * TILE_COLUMNS, np.float32)
    # Hits are rare: flag them with vector instructions, then skip the misses eight at a time.
    words = np.zeros(TILE_COLUMNS // 8, np.uint64)
    flags = words.view(np.uint8)
    while column < len(points) and found + len(tile) <= len(first):
        width = min(TILE_COLUMNS, len(points) - column)
        products = tile[: (stop - start) * width].reshape(stop - start, width)
        np.dot(points[start:stop], points[column : column + width].T, products)
        norms, radius = half_norms[column : column + width], half_radius[column : column + width]
        flags[width:] = 0
        for i in range(start, stop):
            own_norm, own_radius, row = half_norms[i], half_radius[i], products[i - start]
            for j in range(width):
                flags[j] = own_norm + norms[j] - row[j] < max(own_radius, radius[j])
            for word in range(TILE_COLUMNS // 8):
                if words[word]:
                    for j in range(8 * word, 8 * word + 8):
                        first[found], second[found] = i, column + j
                        found += flags[j] & (column + j >= class_ends[i])
        column += width
    return column, found
