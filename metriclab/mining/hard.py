"""Hard mining."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import Selection, TripletsInRange


@dataclass
class HardMiner:
    """Every triplet in the wrong order: d(a,n) < d(a,p)."""

    def __call__(self, batch: Batch) -> Selection:
        return TripletsInRange(batch.positives, batch.negatives, width=0.0, with_hard=True)
