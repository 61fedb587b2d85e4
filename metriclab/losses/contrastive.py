"""The contrastive loss, balanced for training and as Caffe has it."""

from metriclab.losses import caffe
from metriclab.losses.base import PairLoss, Score
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_positive


class ContrastiveLoss(PairLoss):
    """The contrastive loss, with one mean for each kind of pair (Hadsell, Chopra and LeCun, 2006).

        pull = ½ · mean of d² over the positive pairs
        push = ½ · mean of (margin − d)² over the negative pairs with d < margin
        loss = pull + push

    d is the distance between unit-length embeddings. The means are separate because a batch's many negatives
    would dominate a common one. Use it as the classic baseline on pairs, with `MultiSimilarityMiner`: over
    all pairs, the pull on easy positives undoes a pretrained backbone.

    `loss(embeddings, labels, miner=None)` takes B × D embeddings and B integer labels, and returns a scalar.
    It logs `pull` and `push`.

    Args:
        margin: The distance up to which negatives are pushed apart, above 0. Defaults to 2.0.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import ContrastiveLoss
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> ContrastiveLoss(margin=1.0)(embeddings, labels)
        tensor(0.5307)
    """

    def __init__(self, margin: float = 2.0) -> None:
        super().__init__()
        self.margin = require_positive("margin", margin)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        """Compute the loss on what `miner` chooses from `batch`."""
        positives, negatives = miner(batch).pairs()
        costs = caffe.dissimilar_cost(negatives.distance, self.margin)
        pull = positives.mean(positives.squared_distance) / 2
        push = negatives.keep(costs.detach().sign()).mean(costs)
        return Score(pull + push, {"pull": pull, "push": push})


class CaffeContrastiveLoss(PairLoss):
    """Caffe 1.0's contrastive loss, with one mean over positive and negative pairs together.

        loss = ½ · mean of d² for a positive pair, and of max(margin − d, 0)² for a negative one

    d is the distance between unit-length embeddings. Use it to follow a Caffe recipe. Otherwise
    `ContrastiveLoss` keeps a batch's many negatives from dominating the mean.

    `loss(embeddings, labels, miner=None)` takes B × D embeddings and B integer labels, and returns a scalar.
    It logs `pull` and `push`.

    Args:
        margin: The distance up to which negatives are pushed apart, above 0. Defaults to 1.0.
        legacy_version: Whether a negative pair costs max(margin − d², 0) instead. Defaults to False.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import CaffeContrastiveLoss
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> CaffeContrastiveLoss(margin=1.0)(embeddings, labels)
        tensor(0.1987)
    """

    def __init__(self, margin: float = 1.0, legacy_version: bool = False) -> None:
        super().__init__()
        self.margin = require_positive("margin", margin)
        self.legacy_version = legacy_version

    def measure(self, batch: Batch, miner: Miner) -> Score:
        """Compute the loss on what `miner` chooses from `batch`."""
        positives, negatives = miner(batch).pairs()
        count = (positives.weight.sum() + negatives.weight.sum()).clamp(min=1)
        pull = positives.total(positives.squared_distance) / (2 * count)
        costs = caffe.dissimilar_cost(negatives.distance, self.margin, self.legacy_version)
        push = negatives.total(costs) / count
        return Score(pull + push, {"pull": pull, "push": push})
