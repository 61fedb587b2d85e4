"""Triplets drawn at random."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import ChosenTriplets, Selection
from metriclab.range_checks import require_count


@dataclass
class RandomMiner:
    """`per_anchor` uniform (positive, negative) draws for each anchor, from torch's global generator."""

    per_anchor: int = 32

    def __post_init__(self) -> None:
        require_count("per_anchor", self.per_anchor)

    def __call__(self, batch: Batch) -> Selection:
        return ChosenTriplets(batch.positives.draw(self.per_anchor), batch.negatives.draw(self.per_anchor))
