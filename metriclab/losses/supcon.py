"""The supervised contrastive loss."""

from metriclab.losses.base import PairLoss, Score
from metriclab.losses.log_sum_exp import log_sum_exp
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_positive


class SupConLoss(PairLoss):
    """The mean of −log softmax(s / temperature) at an anchor's positives (Khosla et al., 2020).

    s is the cosine, and the softmax runs over all of the anchor's pairs. The result is averaged over
    the anchors that have a positive and a negative.
    """

    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        self.temperature = require_positive("temperature", temperature)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        positives, negatives = miner(batch).pairs()
        scale, count = 1 / self.temperature, positives.weight.sum(1)
        normaliser = log_sum_exp(positives, scale).logaddexp(log_sum_exp(negatives, scale))
        attraction = (positives.weight * positives.similarity).sum(1) * (scale / count.clamp(min=1))
        usable = count.minimum(negatives.weight.amax(1))
        return Score(((normaliser - attraction) * usable).sum() / usable.sum().clamp(min=1))
