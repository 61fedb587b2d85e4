"""The weighted triplet loss."""

from metriclab.losses.base import PairLoss, Score
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_within


class WeightedTripletLoss(PairLoss):
    """The triplet margin loss, averaged over the triplets that violate the margin (Suh et al., 2019).

        loss = mean of d(a,p) − d(a,n) + margin, over the triplets where that is above 0

    d is the Euclidean distance between unit-length embeddings, unless the batch has a custom one. Try it
    first when classes have few images or the backbone learns from scratch. It needs no miner, since triplets
    that meet the margin do not dilute the mean.

    `loss(embeddings, labels, miner=None)` takes B × D embeddings and B integer labels, and returns a scalar.
    It logs `active_triplets`, the number of triplets in the mean.

    Args:
        margin: How much farther than the positive a negative must be, at least 0. Defaults to 0.1.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import WeightedTripletLoss
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> WeightedTripletLoss(margin=0.2)(embeddings, labels)
        tensor(0.5785)
    """

    def __init__(self, margin: float = 0.1) -> None:
        super().__init__()
        self.margin = require_within("margin", margin)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        """Compute the loss on what `miner` chooses from `batch`."""
        positives, negatives = miner(batch).triplets(self.margin)
        active = positives.weight.sum()
        hinges = positives.total(positives.distance + self.margin) - negatives.total(negatives.distance)
        return Score(hinges / active.clamp(min=1), {"active_triplets": active})
