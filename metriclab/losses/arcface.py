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
    """ArcFace: a normalized softmax with a margin on the true class's angle (Deng et al., 2019).

        loss = cross-entropy of the logits scale · cos(θ + margin) for the true class,
               and scale · cos θ for the others

    θ is the angle between an embedding and a class's row of `weight`. Beyond θ + margin = π, where the cosine
    would rise again, cos θ − margin · sin(margin) takes its place. Use it for identities such as faces, or
    wherever you would use `CosFaceLoss`.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.
        margin: The angle that is added, in radians from 0 to π/2. pytorch-metric-learning takes degrees.
            Defaults to 0.2.
        scale: The factor on the cosines, or inverse temperature, above 0. Defaults to 16.0.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import ArcFaceLoss
        >>> loss = ArcFaceLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    def __init__(
        self, num_classes: int, embedding_dim: int, margin: float = 0.2, scale: float = 16.0
    ) -> None:
        super().__init__(num_classes, embedding_dim, scale)
        self.margin = require_within("margin (in radians)", margin, 0, math.pi / 2)

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        logits = self.cosines(batch, self.scale)
        true_class = batch.labels[:, None]
        target = self.scale * self.with_margin(logits.gather(1, true_class) / self.scale)
        return Score(F.cross_entropy(logits.scatter(1, true_class, target), batch.labels))

    def with_margin(self, cosine: Tensor) -> Tensor:
        """Apply the angular margin.

        Args:
            cosine: Values of cos θ, in any shape.

        Returns:
            cos(θ + margin), continued beyond π so that it never rises with θ.
        """
        cos_margin, sin_margin = math.cos(self.margin), math.sin(self.margin)
        # The floor keeps the gradient finite where an embedding is ± its class's row.
        sine = (1 - cosine.square()).clamp(min=torch.finfo(cosine.dtype).eps ** 2).sqrt()
        shifted = cosine * cos_margin - sine * sin_margin
        return torch.where(cosine >= -cos_margin, shifted, cosine - self.margin * sin_margin)
