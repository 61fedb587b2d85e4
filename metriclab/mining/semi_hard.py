"""Semi-hard mining."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import Selection, TripletsInRange
from metriclab.range_checks import require_positive


@dataclass
class SemiHardMiner:
    """Keeps every semi-hard triplet (Schroff, Kalenichenko and Philbin, 2015).

        d(a,p) < d(a,n) < d(a,p) + margin

    Use it with a triplet loss when the hardest negatives mislead, as with noisy labels.

    Args:
        margin: How far beyond the positive a negative may lie, above 0. Defaults to 0.05.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch, SemiHardMiner
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> batch = Batch(embeddings, labels)
        >>> positives, negatives = SemiHardMiner(margin=0.6)(batch).pairs()
        >>> batch.as_matrix(negatives).nonzero().tolist()  # each anchor with its chosen negatives
        [[0, 3], [3, 0]]
    """

    margin: float = 0.05

    def __post_init__(self) -> None:
        require_positive("margin", self.margin)

    def __call__(self, batch: Batch) -> Selection:
        """Choose among the pairs of `batch`, and return the `Selection`."""
        return TripletsInRange(batch.positives, batch.negatives, self.margin)
