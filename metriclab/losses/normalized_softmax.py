"""The normalized softmax loss."""

from torch.nn import functional as F

from metriclab.losses.base import ClassLoss, Score
from metriclab.mining import Batch
from metriclab.range_checks import require_positive


class NormalizedSoftmaxLoss(ClassLoss):
    """The cross-entropy of a softmax over the cosines with the class vectors (Zhai and Wu, 2019).

        loss = mean of −log(exp(scale · cos(x, w_y)) / Σ_c exp(scale · cos(x, w_c)))

    x is an embedding, y its label, and w_c row c of `weight`. Try it first when each class has dozens of
    images, with `scale` from 7 to 12.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.
        scale: The factor on the cosines, or inverse temperature, above 0. Defaults to 12.0.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import NormalizedSoftmaxLoss
        >>> loss = NormalizedSoftmaxLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    def __init__(self, num_classes: int, embedding_dim: int, scale: float = 12.0) -> None:
        super().__init__(num_classes, embedding_dim)
        self.scale = require_positive("scale", scale)

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        return Score(F.cross_entropy(self.cosines(batch, self.scale), batch.labels))
