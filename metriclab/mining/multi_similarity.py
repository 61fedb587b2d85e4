"""Multi-similarity mining."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import ChosenPairs, Selection
from metriclab.range_checks import require_within


@dataclass
class MultiSimilarityMiner:
    """Keeps the pairs that come within `epsilon` of the hardest of the other kind (Wang et al., 2019).

        positives with s(a,p) < max s(a,n) + epsilon
        negatives with s(a,n) > min s(a,p) − epsilon

    s is the cosine. Use it with `MultiSimilarityLoss` or `ContrastiveLoss`, to leave out the pairs that are
    already ranked well.

    Args:
        epsilon: The slack on the cosine, at least 0. A larger one keeps more pairs. Defaults to 0.02.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch, MultiSimilarityMiner
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> batch = Batch(embeddings, labels)
        >>> positives, negatives = MultiSimilarityMiner(epsilon=0.1)(batch).pairs()
        >>> batch.as_matrix(negatives).nonzero().tolist()  # each anchor with its chosen negatives
        [[0, 2], [1, 2], [1, 3], [2, 0], [2, 1], [3, 1]]
    """

    epsilon: float = 0.02

    def __post_init__(self) -> None:
        require_within("epsilon", self.epsilon)

    def __call__(self, batch: Batch) -> Selection:
        """Choose among the pairs of `batch`, and return the `Selection`."""
        positives, negatives = batch.positives, batch.negatives
        positive_hardness, negative_hardness = positives.masked(-1), negatives.masked()
        farthest, nearest = positive_hardness.amax(1, keepdim=True), negative_hardness.amax(1, keepdim=True)
        return ChosenPairs(
            positives.weighted(positive_hardness.gt_(-nearest - self.epsilon)),
            negatives.weighted(negative_hardness.gt_(-farthest - self.epsilon)),
        )
