"""The weighted triplet loss."""

from metriclab.losses.base import PairLoss, Score
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_within


class WeightedTripletLoss(PairLoss):
    """The mean of d(a,p) − d(a,n) + margin over the triplets where it is above 0 (Suh et al., 2019).

    d is the batch's distance: by default the Euclidean one between unit-length embeddings.
    """

    def __init__(self, margin: float = 0.1) -> None:
        super().__init__()
        self.margin = require_within("margin", margin)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        positives, negatives = miner(batch).triplets(self.margin)
        active = positives.weight.sum()
        hinges = positives.total(positives.distance + self.margin) - negatives.total(negatives.distance)
        return Score(hinges / active.clamp(min=1), {"active_triplets": active})
