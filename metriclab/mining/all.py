"""The miner that leaves nothing out."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import ChosenPairs, Selection


@dataclass
class AllMiner:
    """Keeps every pair and every triplet ("batch all").

    This is what a loss gets without a miner. Use it with losses that weight or skip easy pairs themselves,
    such as `WeightedTripletLoss` and `SupConLoss`.

    Examples:
        >>> import torch
        >>> from metriclab.mining import AllMiner, Batch
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> batch = Batch(embeddings, labels)
        >>> positives, negatives = AllMiner()(batch).pairs()
        >>> batch.as_matrix(negatives).nonzero().tolist()  # each anchor with its chosen negatives
        [[0, 2], [0, 3], [1, 2], [1, 3], [2, 0], [2, 1], [3, 0], [3, 1]]
    """

    def __call__(self, batch: Batch) -> Selection:
        """Choose among the pairs of `batch`, and return the `Selection`."""
        return ChosenPairs(batch.positives, batch.negatives)
