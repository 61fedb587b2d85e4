"""Large-margin nearest neighbours, within a batch."""

from metriclab.losses.base import PairLoss, Score
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_count, require_within


class LMNNLoss(PairLoss):
    """(1 − mu) · pull + mu · push (Weinberger and Saul, 2009).

    An anchor's targets are its `k` nearest positives, with ties to the lower row. The pull is the mean
    d² to them. The push is the mean of margin + d²(a,target) − d²(a,n) over the triplets where that is
    above 0. A miner chooses among these triplets, and leaves the pull alone.
    """

    def __init__(self, k: int = 3, mu: float = 0.98, margin: float = 0.3) -> None:
        super().__init__()
        self.k = require_count("k", k)
        self.mu = require_within("mu", mu, 0, 1)
        self.margin = require_within("margin", margin)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        nearest_first = batch.positives.sort_key().argsort(dim=1, descending=True, stable=True)
        targets = batch.positives.take(nearest_first[:, : self.k])
        pull = targets.mean(targets.squared_distance)

        near, impostors = miner(batch.with_positives(targets)).triplets(self.margin, squared=True)
        active = near.weight.sum()
        if batch.distance is None:  # d² = 2 − 2·cosine, and both sides hold the same number of triplets
            gaps = 2 * (impostors.total(impostors.similarity) - near.total(near.similarity))
        else:
            gaps = near.total(near.squared_distance) - impostors.total(impostors.squared_distance)
        push = (self.margin * active + gaps) / active.clamp(min=1)
        return Score(pull.lerp(push, self.mu), {"pull": pull, "push": push, "active_triplets": active})
