"""The contrastive loss, balanced for training and as Caffe has it."""

from metriclab.losses import caffe
from metriclab.losses.base import PairLoss, Score
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_positive


class ContrastiveLoss(PairLoss):
    """½ · mean d² over positive pairs + ½ · mean (margin − d)² over negative pairs with d < margin.

    The formula is that of Hadsell, Chopra and LeCun (2006). Each kind of pair has its own mean, because
    a batch's many negatives would swamp a common one.
    """

    def __init__(self, margin: float = 2.0) -> None:
        super().__init__()
        self.margin = require_positive("margin", margin)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        positives, negatives = miner(batch).pairs()
        costs = caffe.dissimilar_cost(negatives.distance, self.margin)
        pull = positives.mean(positives.squared_distance) / 2
        push = negatives.keep(costs.detach().sign()).mean(costs)
        return Score(pull + push, {"pull": pull, "push": push})


class CaffeContrastiveLoss(PairLoss):
    """`caffe.contrastive_loss` over the chosen pairs: one mean over positives and negatives together."""

    def __init__(self, margin: float = 1.0, legacy_version: bool = False) -> None:
        super().__init__()
        self.margin = require_positive("margin", margin)
        self.legacy_version = legacy_version

    def measure(self, batch: Batch, miner: Miner) -> Score:
        positives, negatives = miner(batch).pairs()
        count = (positives.weight.sum() + negatives.weight.sum()).clamp(min=1)
        pull = positives.total(positives.squared_distance) / (2 * count)
        costs = caffe.dissimilar_cost(negatives.distance, self.margin, self.legacy_version)
        push = negatives.total(costs) / count
        return Score(pull + push, {"pull": pull, "push": push})
