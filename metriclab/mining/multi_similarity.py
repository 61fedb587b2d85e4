"""Multi-similarity mining."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import ChosenPairs, Selection
from metriclab.range_checks import require_within


@dataclass
class MultiSimilarityMiner:
    """Pairs that come within `epsilon` of the other kind's hardest (Wang et al., 2019).

    With s the cosine, it keeps positives with s(a,p) < max s(a,n) + epsilon, and negatives with
    s(a,n) > min s(a,p) − epsilon.
    """

    epsilon: float = 0.02

    def __post_init__(self) -> None:
        require_within("epsilon", self.epsilon)

    def __call__(self, batch: Batch) -> Selection:
        positives, negatives = batch.positives, batch.negatives
        negated_positive, negative = positives.masked(-1), negatives.masked()
        farthest, nearest = negated_positive.amax(1, keepdim=True), negative.amax(1, keepdim=True)
        return ChosenPairs(
            positives.weighted(negated_positive.gt_(-nearest - self.epsilon)),
            negatives.weighted(negative.gt_(-farthest - self.epsilon)),
        )
