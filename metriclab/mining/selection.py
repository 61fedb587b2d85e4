"""What a miner is, and what it hands to a loss."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from metriclab.mining.batch import Batch
from metriclab.mining.counting import count_triplets
from metriclab.mining.pairs import Pairs


class Selection(Protocol):
    """A miner's choice. Both answers are (positive pairs, negative pairs)."""

    def pairs(self) -> tuple[Pairs, Pairs]:
        """The chosen pairs, each with weight 1."""
        ...

    def triplets(self, margin: float = math.inf, squared: bool = False) -> tuple[Pairs, Pairs]:
        """Pairs weighted by how many chosen triplets with d(a,n) < d(a,p) + margin they stand in.

        With `squared`, the margin is between squared distances.
        """
        ...


class Miner(Protocol):
    """Chooses the pairs and triplets of a batch that count."""

    def __call__(self, batch: Batch) -> Selection: ...


def margin_boundary(positives: Pairs, margin: float, squared: bool) -> Tensor:
    """For each positive pair, the distance under which a negative violates the margin."""
    if squared:
        square = positives.squared_distance.detach() + margin
        return square.abs().sqrt_().copysign_(square)
    return positives.distance.detach() + margin


@dataclass(frozen=True)
class ChosenPairs:
    """Some pairs, and every triplet that an anchor's positive and negative pairs make."""

    positives: Pairs
    negatives: Pairs

    def pairs(self) -> tuple[Pairs, Pairs]:
        return self.positives, self.negatives

    def triplets(self, margin: float = math.inf, squared: bool = False) -> tuple[Pairs, Pairs]:
        positives, negatives = self.positives, self.negatives
        if margin == math.inf:
            return (
                positives.weighted(positives.weight * negatives.weight.sum(1, keepdim=True)),
                negatives.weighted(negatives.weight * positives.weight.sum(1, keepdim=True)),
            )
        return count_triplets(positives, negatives, margin_boundary(positives, margin, squared))


@dataclass(frozen=True)
class ChosenTriplets:
    """Single triplets: slot (a, k) of `positives` with the same slot of `negatives`, if neither is empty."""

    positives: Pairs
    negatives: Pairs

    def pairs(self) -> tuple[Pairs, Pairs]:
        positives, negatives = self.triplets()
        return positives.distinct(), negatives.distinct()

    def triplets(self, margin: float = math.inf, squared: bool = False) -> tuple[Pairs, Pairs]:
        weight = self.positives.weight * self.negatives.weight
        if margin < math.inf:
            weight *= self.negatives.distance < margin_boundary(self.positives, margin, squared)
        return self.positives.weighted(weight), self.negatives.weighted(weight)


@dataclass(frozen=True)
class TripletsInRange:
    """The triplets whose negative lies less than `width` beyond their positive or, `with_hard`, before it."""

    positives: Pairs
    negatives: Pairs
    width: float
    with_hard: bool = False

    def pairs(self) -> tuple[Pairs, Pairs]:
        positives, negatives = self.triplets()
        return positives.weighted(positives.weight.sign_()), negatives.weighted(negatives.weight.sign_())

    def triplets(self, margin: float = math.inf, squared: bool = False) -> tuple[Pairs, Pairs]:
        distance = self.positives.distance.detach()
        high = margin_boundary(self.positives, margin, squared).minimum(distance + self.width)
        return count_triplets(self.positives, self.negatives, high, None if self.with_hard else distance)
