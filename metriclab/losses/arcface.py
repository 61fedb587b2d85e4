"""ArcFace."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from metriclab.losses.base import Score
from metriclab.losses.normalized_softmax import NormalizedSoftmaxLoss
from metriclab.mining import Batch
from metriclab.range_checks import require_within


class ArcFaceLoss(NormalizedSoftmaxLoss):
    """A normalized softmax in which the true class's cosine is cos(θ + margin) (Deng et al., 2019).

    `margin` is in radians. MemorySnapshot θ + margin = π, where that would rise again, it is
    cos θ − margin · sin(margin).
    """

    def __init__(
        self, num_classes: int, embedding_dim: int, margin: float = 0.2, scale: float = 16.0
    ) -> None:
        super().__init__(num_classes, embedding_dim, scale)
        self.margin = require_within("margin (in radians)", margin, 0, math.pi / 2)

    def measure(self, batch: Batch) -> Score:
        logits = self.cosines(batch, self.scale)
        true_class = batch.labels[:, None]
        target = self.scale * self.with_margin(logits.gather(1, true_class) / self.scale)
        return Score(F.cross_entropy(logits.scatter(1, true_class, target), batch.labels))

    def with_margin(self, cosine: Tensor) -> Tensor:
        cos_margin, sin_margin = math.cos(self.margin), math.sin(self.margin)
        # The floor keeps the gradient finite where an embedding is ± its class's row.
        sine = (1 - cosine.square()).clamp(min=torch.finfo(cosine.dtype).eps ** 2).sqrt()
        shifted = cosine * cos_margin - sine * sin_margin
        return torch.where(cosine >= -cos_margin, shifted, cosine - self.margin * sin_margin)
