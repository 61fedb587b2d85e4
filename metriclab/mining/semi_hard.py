"""Semi-hard mining."""

import math
from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.counting import count_triplets
from metriclab.mining.pairs import Pairs
from metriclab.mining.ranges import above_zero
from metriclab.mining.selection import Selection, reach


@dataclass
class SemiHardMiner:
    """Every triplet with d(a,p) < d(a,n) < d(a,p) + margin (Schroff, Kalenichenko and Philbin, 2015)."""

    margin: float = 0.2

    def __post_init__(self) -> None:
        above_zero("margin", self.margin)

    def __call__(self, batch: Batch) -> Selection:
        return _Band(batch.positives, batch.negatives, self.margin)


@dataclass(frozen=True)
class _Band:
    """The triplets whose negative lies less than `width` beyond their positive."""

    positives: Pairs
    negatives: Pairs
    width: float

    def pairs(self) -> tuple[Pairs, Pairs]:
        positives, negatives = self.triplets()
        return positives.weighted(positives.weight.sign_()), negatives.weighted(negatives.weight.sign_())

    def triplets(self, margin: float = math.inf, squared: bool = False) -> tuple[Pairs, Pairs]:
        low = self.positives.distance.detach()
        high = reach(self.positives, margin, squared).minimum(low + self.width)
        return count_triplets(self.positives, self.negatives, high, low)
