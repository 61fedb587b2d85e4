"""The Proxy-Anchor loss."""

import torch

from metriclab.losses.base import ClassLoss, Score
from metriclab.losses.log_sum_exp import soft_hinge
from metriclab.mining import Batch, Pairs
from metriclab.range_checks import require_positive, require_within


class ProxyAnchorLoss(ClassLoss):
    """Each class's proxy pulls the batch's members of that class and pushes the rest (Kim et al., 2020).

    pull = log(1 + Σ_members exp(−scale · (s − margin))), averaged over the classes in the batch
    push = log(1 + Σ_others exp(scale · (s + margin))), averaged over all classes
    """

    def __init__(
        self, num_classes: int, embedding_dim: int, margin: float = 0.1, scale: float = 12.0
    ) -> None:
        super().__init__(num_classes, embedding_dim)
        self.margin = require_within("margin", margin)
        self.scale = require_positive("scale", scale)

    def measure(self, batch: Batch) -> Score:
        cosine = self.cosines(batch)
        classes = torch.arange(self.num_classes, device=cosine.device).expand_as(cosine)
        members = Pairs(cosine, torch.zeros_like(cosine).scatter_(1, batch.labels[:, None], 1.0), classes)
        others = members.weighted(1 - members.weight)
        pull = soft_hinge(members, -self.scale, self.margin, dim=0).sum() / members.weight.amax(0).sum()
        push = soft_hinge(others, self.scale, -self.margin, dim=0).mean()
        return Score(pull + push, {"pull": pull, "push": push})
