"""The normalized softmax loss."""

from torch.nn import functional as F

from metriclab.losses.base import ClassLoss, Score
from metriclab.mining import Batch
from metriclab.range_checks import require_positive


class NormalizedSoftmaxLoss(ClassLoss):
    """Cross-entropy of the softmax over classes c of scale · cos(x, w_c) (Zhai and Wu, 2019).

    `weight` is classes × dim.
    """

    def __init__(self, num_classes: int, embedding_dim: int, scale: float = 12.0) -> None:
        super().__init__(num_classes, embedding_dim)
        self.scale = require_positive("scale", scale)

    def measure(self, batch: Batch) -> Score:
        return Score(F.cross_entropy(self.cosines(batch, self.scale), batch.labels))
