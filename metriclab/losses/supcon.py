"""The supervised contrastive loss."""

from metriclab.losses.base import PairLoss, Score
from metriclab.losses.log_sum_exp import log_sum_exp
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_positive


class SupConLoss(PairLoss):
    """The supervised contrastive loss (Khosla et al., 2020).

        loss(a) = mean over its positives p of −log(exp(s(a,p) / T) / Σ_j exp(s(a,j) / T))

    s is the cosine, T the temperature, and j runs over all of the anchor's positives and negatives. The
    result is the mean over the anchors that have both. Use it when a batch has several images or augmented
    views of each class. With one positive for each anchor it is the InfoNCE (NT-Xent) loss.

    `loss(embeddings, labels, miner=None)` takes B × D embeddings and B integer labels, and returns a scalar.

    Args:
        temperature: T, above 0. A lower one puts more weight on the hardest negatives. Defaults to 0.1.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import SupConLoss
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> SupConLoss(temperature=0.1)(embeddings, labels)
        tensor(2.9668)
    """

    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        self.temperature = require_positive("temperature", temperature)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        """Compute the loss on what `miner` chooses from `batch`."""
        positives, negatives = miner(batch).pairs()
        scale, count = 1 / self.temperature, positives.weight.sum(1)
        normaliser = log_sum_exp(positives, scale).logaddexp(log_sum_exp(negatives, scale))
        attraction = (positives.weight * positives.similarity).sum(1) * (scale / count.clamp(min=1))
        usable = count.minimum(negatives.weight.amax(1))
        return Score(((normaliser - attraction) * usable).sum() / usable.sum().clamp(min=1))
