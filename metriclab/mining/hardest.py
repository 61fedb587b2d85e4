"""Batch-hard mining."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import ChosenTriplets, Selection


@dataclass
class HardestMiner:
    """Keeps each anchor's farthest positive with its nearest negative (Hermans, Beyer and Leibe, 2017).

    This is "batch hard" mining, the usual choice in person re-identification. Ties go to the lower row. With
    a triplet loss on fine-grained classes, it collapses the embeddings.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch, HardestMiner
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> batch = Batch(embeddings, labels)
        >>> positives, negatives = HardestMiner()(batch).pairs()
        >>> batch.as_matrix(negatives).nonzero().tolist()  # each anchor with its chosen negatives
        [[0, 2], [1, 2], [2, 1], [3, 1]]
    """

    def __call__(self, batch: Batch) -> Selection:
        """Choose among the pairs of `batch`, and return the `Selection`."""
        farthest = batch.positives.sort_key(-1).max(1, keepdim=True).indices
        nearest = batch.negatives.sort_key().max(1, keepdim=True).indices
        return ChosenTriplets(batch.positives.take(farthest), batch.negatives.take(nearest))
