"""Hard mining."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import Selection, TripletsInRange


@dataclass
class HardMiner:
    """Keeps every triplet whose negative is nearer than its positive.

        d(a,n) < d(a,p)

    Use it to train only on the ranking's mistakes. It finds fewer triplets as the model improves.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch, HardMiner
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> batch = Batch(embeddings, labels)
        >>> positives, negatives = HardMiner()(batch).pairs()
        >>> batch.as_matrix(negatives).nonzero().tolist()  # each anchor with its chosen negatives
        [[0, 2], [1, 2], [1, 3], [2, 0], [2, 1], [3, 1]]
    """

    def __call__(self, batch: Batch) -> Selection:
        """Choose among the pairs of `batch`, and return the `Selection`."""
        return TripletsInRange(batch.positives, batch.negatives, width=0.0, with_hard=True)
