"""The Proxy-Anchor loss."""

import torch

from metriclab.losses.base import ClassLoss, Score
from metriclab.losses.log_sum_exp import log1p_sum_exp
from metriclab.mining import Batch, Pairs
from metriclab.range_checks import require_positive, require_within


class ProxyAnchorLoss(ClassLoss):
    """Proxy-Anchor: each class's proxy pulls its members and pushes all others (Kim et al., 2020).

        pull = log(1 + Σ_members exp(−scale · (s − margin))), averaged over the batch's classes
        push = log(1 + Σ_others exp(scale · (s + margin))), averaged over all classes
        loss = pull + push

    s is the cosine of an embedding with a proxy, which is a row of `weight`. Use it to weight samples by how
    hard they are, as a pair loss does, without needing positives in the batch.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar. It
    logs `pull` and `push`.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.
        margin: The cosine that members should exceed, and whose negative the others should stay under. It is
            at least 0. Defaults to 0.1.
        scale: The factor on the cosines, or inverse temperature, above 0. Defaults to 12.0.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import ProxyAnchorLoss
        >>> loss = ProxyAnchorLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    def __init__(
        self, num_classes: int, embedding_dim: int, margin: float = 0.1, scale: float = 12.0
    ) -> None:
        super().__init__(num_classes, embedding_dim)
        self.margin = require_within("margin", margin)
        self.scale = require_positive("scale", scale)

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        cosine = self.cosines(batch)
        classes = torch.arange(self.num_classes, device=cosine.device).expand_as(cosine)
        members = Pairs(cosine, torch.zeros_like(cosine).scatter_(1, batch.labels[:, None], 1.0), classes)
        others = members.weighted(1 - members.weight)
        pull = log1p_sum_exp(members, -self.scale, self.margin, dim=0).sum() / members.weight.amax(0).sum()
        push = log1p_sum_exp(others, self.scale, -self.margin, dim=0).mean()
        return Score(pull + push, {"pull": pull, "push": push})
