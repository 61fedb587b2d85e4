"""The margin loss."""

import torch
from torch import nn

from metriclab.losses.base import PairLoss, Score
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_within


class MarginLoss(PairLoss):
    """The margin loss, which keeps positives inside a boundary and negatives outside (Wu et al., 2017).

        loss = Σ max(0, d(a,p) − beta + margin) + max(0, beta − d(a,n) + margin), over triplets,
               divided by the number of terms that are above 0

    d is the distance between unit-length embeddings. Use it with `DistanceWeightedMiner`. Unlike the
    contrastive loss, it stops pulling a positive once that is near enough.

    `loss(embeddings, labels, miner=None)` takes B × D embeddings and B integer labels, and returns a scalar.
    It logs `pull`, `push` and `active_pairs`.

    Args:
        margin: How far from the boundary each pair must be, at least 0. Defaults to 0.3.
        beta: The boundary between positive and negative distances, at least 0. Defaults to 1.2.
        learn_beta: Whether `beta` is a parameter, one for all classes. Defaults to False.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import MarginLoss
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> MarginLoss(margin=0.2)(embeddings, labels)
        tensor(0.8841)
    """

    def __init__(self, margin: float = 0.3, beta: float = 1.2, learn_beta: bool = False) -> None:
        super().__init__()
        self.margin = require_within("margin", margin)
        beta = require_within("beta", beta)
        self.beta = nn.Parameter(torch.tensor(beta)) if learn_beta else beta

    def measure(self, batch: Batch, miner: Miner) -> Score:
        """Compute the loss on what `miner` chooses from `batch`."""
        positives, negatives = miner(batch).triplets()
        too_far = (positives.distance - (self.beta - self.margin)).relu_()
        too_near = (self.beta + self.margin - negatives.distance).relu_()
        active = positives.total(too_far.detach().sign()) + negatives.total(too_near.detach().sign())
        divisor = active.clamp(min=1)
        pull, push = positives.total(too_far) / divisor, negatives.total(too_near) / divisor
        return Score(pull + push, {"pull": pull, "push": push, "active_pairs": active})
