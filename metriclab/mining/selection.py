"""What a miner is, and what it hands to a loss."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from metriclab.mining.batch import Batch
from metriclab.mining.counting import count_triplets
from metriclab.mining.pairs import Pairs


class Selection(Protocol):
    """What a miner returns: its choice, which a loss can read as pairs or as triplets.

    Triplets are counted, not listed. A hinge over many triplets is a weighted sum of distances, in which a
    pair's weight is the number of active triplets that it belongs to. That takes B² memory, where a list
    takes up to B³. `ChosenPairs` and `ChosenTriplets` implement this protocol.

    Examples:
        >>> import torch
        >>> from metriclab.mining import AllMiner, Batch
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> positives, negatives = AllMiner()(Batch(embeddings, labels)).triplets(margin=0.2)
        >>> positives.weight.sum()  # the number of active triplets
        tensor(6.)
        >>> positives.total(positives.distance + 0.2) - negatives.total(negatives.distance)  # their hinges
        tensor(3.4711)
    """

    def pairs(self) -> tuple[Pairs, Pairs]:
        """Give the choice as pairs.

        Returns:
            The positive and the negative pairs, each chosen pair with weight 1.
        """
        ...

    def triplets(self, margin: float = math.inf, squared: bool = False) -> tuple[Pairs, Pairs]:
        """Give the chosen triplets with d(a,n) < d(a,p) + margin, as counts on their pairs.

        Args:
            margin: The loss's margin. Defaults to infinity, with which every chosen triplet counts.
            squared: Whether the margin is between squared distances. Defaults to False.

        Returns:
            The positive and the negative pairs, each weighted by the number of those triplets that it is in.
        """
        ...


class Miner(Protocol):
    """The protocol of a miner, which is any callable from a `Batch` to a `Selection`.

    A miner works with every loss on pairs or triplets. Try yours with `check_miner`.

    Examples:
        >>> from metriclab.mining import ChosenPairs, check_miner
        >>> def near_negatives(batch):
        ...     return ChosenPairs(batch.positives, batch.negatives.keep(batch.negatives.distance < 1.3))
        >>> check_miner(near_negatives)
    """

    def __call__(self, batch: Batch) -> Selection:
        """Choose pairs or triplets.

        Args:
            batch: The step's embeddings and labels, which must be left unchanged.

        Returns:
            A choice among `batch.positives` and `batch.negatives`.
        """
        ...


def margin_boundary(positives: Pairs, margin: float, squared: bool) -> Tensor:
    """For each positive pair, the distance under which a negative violates the margin."""
    if squared:
        square = positives.squared_distance.detach() + margin
        return square.abs().sqrt_().copysign_(square)
    return positives.distance.detach() + margin


@dataclass(frozen=True)
class ChosenPairs:
    """A `Selection` of pairs. Its triplets join each of an anchor's positives with each of its negatives.

    Args:
        positives: Some of a batch's positives, with weights of 0 or 1.
        negatives: Some of its negatives, likewise.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch, ChosenPairs
        >>> batch = Batch(torch.eye(4), torch.tensor([0, 0, 1, 1]))
        >>> positives, negatives = ChosenPairs(batch.positives, batch.negatives).triplets()
        >>> positives.weight.sum()  # 4 anchors × 1 positive × 2 negatives
        tensor(8.)
    """

    positives: Pairs
    negatives: Pairs

    def pairs(self) -> tuple[Pairs, Pairs]:
        """Return the positive and the negative pairs as they were given."""
        return self.positives, self.negatives

    def triplets(self, margin: float = math.inf, squared: bool = False) -> tuple[Pairs, Pairs]:
        """Count the active triplets that the pairs make, as `Selection.triplets` describes."""
        positives, negatives = self.positives, self.negatives
        if margin == math.inf:
            return (
                positives.weighted(positives.weight * negatives.weight.sum(1, keepdim=True)),
                negatives.weighted(negatives.weight * positives.weight.sum(1, keepdim=True)),
            )
        return count_triplets(positives, negatives, margin_boundary(positives, margin, squared))


@dataclass(frozen=True)
class ChosenTriplets:
    """A `Selection` of single triplets, each made of the same slot in two sets of pairs.

    Args:
        positives: B × K slots of a batch's positives, as from `Pairs.take` or `Pairs.draw`.
        negatives: As many slots of its negatives. A slot that is empty on either side holds no triplet.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch, ChosenTriplets
        >>> batch = Batch(torch.eye(4), torch.tensor([0, 0, 1, 1]))
        >>> selection = ChosenTriplets(batch.positives.draw(3), batch.negatives.draw(3))
        >>> selection.triplets()[0].weight.sum()  # 4 anchors × 3 draws
        tensor(12.)
    """

    positives: Pairs
    negatives: Pairs

    def pairs(self) -> tuple[Pairs, Pairs]:
        """Return the positive and the negative pairs that are in any triplet, each once."""
        positives, negatives = self.triplets()
        return positives.distinct(), negatives.distinct()

    def triplets(self, margin: float = math.inf, squared: bool = False) -> tuple[Pairs, Pairs]:
        """Keep the triplets that violate the margin, as `Selection.triplets` describes."""
        weight = self.positives.weight * self.negatives.weight
        if margin < math.inf:
            weight *= self.negatives.distance < margin_boundary(self.positives, margin, squared)
        return self.positives.weighted(weight), self.negatives.weighted(weight)


@dataclass(frozen=True)
class TripletsInRange:
    """The triplets with d(a,p) < d(a,n) < d(a,p) + width. `with_hard` removes the lower limit."""

    positives: Pairs
    negatives: Pairs
    width: float
    with_hard: bool = False

    def pairs(self) -> tuple[Pairs, Pairs]:
        """Return the positive and the negative pairs that are in any triplet, each once."""
        positives, negatives = self.triplets()
        return positives.weighted(positives.weight.sign_()), negatives.weighted(negatives.weight.sign_())

    def triplets(self, margin: float = math.inf, squared: bool = False) -> tuple[Pairs, Pairs]:
        """Count the active triplets in the range, as `Selection.triplets` describes."""
        distance = self.positives.distance.detach()
        high = margin_boundary(self.positives, margin, squared).minimum(distance + self.width)
        return count_triplets(self.positives, self.negatives, high, None if self.with_hard else distance)
