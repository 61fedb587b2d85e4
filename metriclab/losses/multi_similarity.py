"""The multi-similarity loss."""

from metriclab.losses.base import PairLoss, Score
from metriclab.losses.log_sum_exp import soft_hinge
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_positive, require_within


class MultiSimilarityLoss(PairLoss):
    """The mean over anchors of a pull and a push on cosines s (Wang et al., 2019).

    pull = log(1 + Σ_p exp(−alpha · (s − base))) / alpha
    push = log(1 + Σ_n exp(beta · (s − base))) / beta
    """

    def __init__(self, alpha: float = 2.0, beta: float = 10.0, base: float = 0.5) -> None:
        super().__init__()
        self.alpha = require_positive("alpha", alpha)
        self.beta = require_positive("beta", beta)
        self.base = require_within("base", base, -1, 1)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        positives, negatives = miner(batch).pairs()
        pull = soft_hinge(positives, -self.alpha, self.base).mean() / self.alpha
        push = soft_hinge(negatives, self.beta, self.base).mean() / self.beta
        return Score(pull + push, {"pull": pull, "push": push})
