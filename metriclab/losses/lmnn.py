"""Large-margin nearest neighbours, within a batch."""

from metriclab.losses.base import PairLoss, Score
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_count, require_within


class LMNNLoss(PairLoss):
    """The large-margin nearest neighbour loss, within a batch (Weinberger and Saul, 2009).

        pull = mean of d²(a,t)
        push = mean of margin + d²(a,t) − d²(a,n), over the triplets where that is above 0
        loss = (1 − mu) · pull + mu · push

    An anchor's targets t are its `k` nearest positives, with ties to the lower row. A miner chooses among the
    push's triplets, and leaves the pull alone. Use it when a class may form several clusters, since only near
    positives are pulled together.

    `loss(embeddings, labels, miner=None)` takes B × D embeddings and B integer labels, and returns a scalar.
    It logs `pull`, `push` and `active_triplets`.

    Args:
        k: The number of target neighbours, at least 1. Defaults to 3.
        mu: The weight of the push, from 0 to 1. At 0.5 the pull collapses a deep network. Defaults to 0.98.
        margin: The margin between squared distances, at least 0. Defaults to 0.3.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import LMNNLoss
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> LMNNLoss(k=1)(embeddings, labels)
        tensor(0.8065)
    """

    def __init__(self, k: int = 3, mu: float = 0.98, margin: float = 0.3) -> None:
        super().__init__()
        self.k = require_count("k", k)
        self.mu = require_within("mu", mu, 0, 1)
        self.margin = require_within("margin", margin)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        """Compute the loss on what `miner` chooses from `batch`."""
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
