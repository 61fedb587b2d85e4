"""Batch-hard mining."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import ChosenTriplets, Selection


@dataclass
class HardestMiner:
    """Each anchor's farthest positive with its nearest negative (Hermans, Beyer and Leibe, 2017).

    Ties go to the lower column.
    """

    def __call__(self, batch: Batch) -> Selection:
        farthest = batch.positives.sort_key(-1).max(1, keepdim=True).indices
        nearest = batch.negatives.sort_key().max(1, keepdim=True).indices
        return ChosenTriplets(batch.positives.take(farthest), batch.negatives.take(nearest))
