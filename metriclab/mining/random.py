"""Triplets drawn at random."""

from dataclasses import dataclass

from metriclab.mining.batch import Batch
from metriclab.mining.selection import ChosenTriplets, Selection
from metriclab.range_checks import require_count


@dataclass
class RandomMiner:
    """Draws triplets for each anchor uniformly, with replacement.

    Use it as the baseline that shows what another miner adds. It draws from torch's global generator.

    Args:
        per_anchor: The number of (positive, negative) draws for each anchor, at least 1. Defaults to 32.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch, RandomMiner
        >>> batch = Batch(torch.eye(4), torch.tensor([0, 0, 1, 1]))
        >>> positives, negatives = RandomMiner(per_anchor=5)(batch).triplets()
        >>> positives.weight.sum(1)  # the triplets of each anchor
        tensor([5., 5., 5., 5.])
    """

    per_anchor: int = 32

    def __post_init__(self) -> None:
        require_count("per_anchor", self.per_anchor)

    def __call__(self, batch: Batch) -> Selection:
        """Choose among the pairs of `batch`, and return the `Selection`."""
        return ChosenTriplets(batch.positives.draw(self.per_anchor), batch.negatives.draw(self.per_anchor))
