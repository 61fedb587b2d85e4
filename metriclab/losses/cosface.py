"""CosFace."""

from torch.nn import functional as F

from metriclab.losses.base import Score
from metriclab.losses.normalized_softmax import NormalizedSoftmaxLoss
from metriclab.mining import Batch
from metriclab.range_checks import require_within


class CosFaceLoss(NormalizedSoftmaxLoss):
    """A normalized softmax in which the true class's cosine is cos θ − margin (Wang et al., 2018)."""

    def __init__(
        self, num_classes: int, embedding_dim: int, margin: float = 0.15, scale: float = 16.0
    ) -> None:
        super().__init__(num_classes, embedding_dim, scale)
        self.margin = require_within("margin", margin)

    def measure(self, batch: Batch) -> Score:
        logits = self.cosines(batch, self.scale)
        true_class = batch.labels[:, None]
        logits.scatter_add_(1, true_class, logits.new_full(true_class.shape, -self.scale * self.margin))
        return Score(F.cross_entropy(logits, batch.labels))
