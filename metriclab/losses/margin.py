"""The margin loss."""

import torch
from torch import nn

from metriclab.losses.base import PairLoss, Score
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_within


class MarginLoss(PairLoss):
    """Keeps positives `margin` inside a boundary `beta`, and negatives as far outside (Wu et al., 2017).

    Each triplet adds max(0, d(a,p) − beta + margin) + max(0, beta − d(a,n) + margin), and the sum is
    divided by the number of these terms that are above 0. With `learn_beta`, beta is a parameter.
    """

    def __init__(self, margin: float = 0.3, beta: float = 1.2, learn_beta: bool = False) -> None:
        super().__init__()
        self.margin = require_within("margin", margin)
        beta = require_within("beta", beta)
        self.beta = nn.Parameter(torch.tensor(beta)) if learn_beta else beta

    def measure(self, batch: Batch, miner: Miner) -> Score:
        positives, negatives = miner(batch).triplets()
        too_far = (positives.distance - (self.beta - self.margin)).relu_()
        too_near = (self.beta + self.margin - negatives.distance).relu_()
        active = positives.total(too_far.detach().sign()) + negatives.total(too_near.detach().sign())
        divisor = active.clamp(min=1)
        pull, push = positives.total(too_far) / divisor, negatives.total(too_near) / divisor
        return Score(pull + push, {"pull": pull, "push": push, "active_pairs": active})
