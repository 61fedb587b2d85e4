"""Batch-hard mining."""

from dataclasses import dataclass
from typing import Literal

from metriclab.mining.batch import Batch
from metriclab.mining.selection import ChosenTriplets, Selection


@dataclass
class HardMiner:
    """Each anchor's farthest positive with its nearest negative (Hermans, Beyer and Leibe, 2017).

    With `positive="nearest"` it takes the nearest positive instead (Xuan, Stylianou and Pless, 2020). Ties go
    to the lower column.
    """

    positive: Literal["farthest", "nearest"] = "farthest"

    def __call__(self, batch: Batch) -> Selection:
        chosen = batch.positives.masked(-1 if self.positive == "farthest" else 1).max(1, keepdim=True).indices
        nearest = batch.negatives.masked().max(1, keepdim=True).indices
        return ChosenTriplets(batch.positives.take(chosen), batch.negatives.take(nearest))
