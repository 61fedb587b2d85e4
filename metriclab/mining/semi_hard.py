"""Semi-hard mining."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import Selection, TripletsInRange
from metriclab.range_checks import require_positive


@dataclass
class SemiHardMiner:
    """Every triplet with d(a,p) < d(a,n) < d(a,p) + margin (Schroff, Kalenichenko and Philbin, 2015)."""

    margin: float = 0.05

    def __post_init__(self) -> None:
        require_positive("margin", self.margin)

    def __call__(self, batch: Batch) -> Selection:
        return TripletsInRange(batch.positives, batch.negatives, self.margin)
