"""The multi-similarity loss."""

from metriclab.losses.base import PairLoss, Score
from metriclab.losses.log_sum_exp import log1p_sum_exp
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_positive, require_within


class MultiSimilarityLoss(PairLoss):
    """The multi-similarity loss, which weights each pair by how hard it is (Wang et al., 2019).

        pull = log(1 + Σ_p exp(−alpha · (s − base))) / alpha
        push = log(1 + Σ_n exp(beta · (s − base))) / beta
        loss = mean of pull + push over the anchors

    s is the cosine of an anchor with a positive p or a negative n. Use it, with `MultiSimilarityMiner`, for a
    pair loss in which the hardest pairs get most of the gradient.

    `loss(embeddings, labels, miner=None)` takes B × D embeddings and B integer labels, and returns a scalar.
    It logs `pull` and `push`.

    Args:
        alpha: How sharply the pull favours hard positives, above 0. Defaults to 2.0.
        beta: How sharply the push favours hard negatives, above 0. Defaults to 10.0.
        base: The cosine that positives should exceed and negatives stay under, from −1 to 1. Defaults to 0.5.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import MultiSimilarityLoss
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> MultiSimilarityLoss(beta=40.0)(embeddings, labels)
        tensor(0.6791)
    """

    def __init__(self, alpha: float = 2.0, beta: float = 10.0, base: float = 0.5) -> None:
        super().__init__()
        self.alpha = require_positive("alpha", alpha)
        self.beta = require_positive("beta", beta)
        self.base = require_within("base", base, -1, 1)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        """Compute the loss on what `miner` chooses from `batch`."""
        positives, negatives = miner(batch).pairs()
        pull = log1p_sum_exp(positives, -self.alpha, self.base).mean() / self.alpha
        push = log1p_sum_exp(negatives, self.beta, self.base).mean() / self.beta
        return Score(pull + push, {"pull": pull, "push": push})
