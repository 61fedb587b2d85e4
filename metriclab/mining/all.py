"""The miner that leaves nothing out."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import ChosenPairs, Selection


@dataclass
class AllMiner:
    """Every pair and every triplet."""

    def __call__(self, batch: Batch) -> Selection:
        return ChosenPairs(batch.positives, batch.negatives)
