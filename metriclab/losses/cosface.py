"""CosFace."""

from torch.nn import functional as F

from metriclab.losses.base import Score
from metriclab.losses.normalized_softmax import NormalizedSoftmaxLoss
from metriclab.mining import Batch
from metriclab.range_checks import require_within


class CosFaceLoss(NormalizedSoftmaxLoss):
    """CosFace: a normalized softmax with a margin on the true class's cosine (Wang et al., 2018).

        loss = cross-entropy of the logits scale · (cos θ − margin) for the true class,
               and scale · cos θ for the others

    θ is the angle between an embedding and a class's row of `weight`. Use it in place of
    `NormalizedSoftmaxLoss` to keep tightening classes that are already told apart.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.
        margin: What is subtracted from the true class's cosine, at least 0. Defaults to 0.15.
        scale: The factor on the cosines, or inverse temperature, above 0. Defaults to 16.0.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import CosFaceLoss
        >>> loss = CosFaceLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    def __init__(
        self, num_classes: int, embedding_dim: int, margin: float = 0.15, scale: float = 16.0
    ) -> None:
        super().__init__(num_classes, embedding_dim, scale)
        self.margin = require_within("margin", margin)

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        logits = self.cosines(batch, self.scale)
        true_class = batch.labels[:, None]
        logits.scatter_add_(1, true_class, logits.new_full(true_class.shape, -self.scale * self.margin))
        return Score(F.cross_entropy(logits, batch.labels))
