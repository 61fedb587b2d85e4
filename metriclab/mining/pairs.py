"""Weighted pairs, one row of them for each anchor."""

import torch
from torch import Tensor

from metriclab.mining.geometry import affine, distances

# This stands for infinity where that would make a NaN. It is a power of two, so that it cancels exactly.
MASK_VALUE = 2.0**100


class Pairs:
    """Weighted pairs, as one row of K slots for each of B anchors.

    Slot (a, k) pairs anchor a with reference `columns[a, k]`. A pair is left out by setting its weight to 0,
    so shapes do not depend on the data and a GPU never waits for the host. You get pairs from a `Batch` or a
    `Selection`. `keep`, `take` and `draw` choose among them, and `total` and `mean` reduce over them.

    Args:
        similarity: The B × K similarities, with gradients.
        weight: B × K, without gradients. It says how many times each pair counts, and is 0 in an empty slot.
        columns: B × K indices of the references.
        distance: The B × K distances, with gradients. Defaults to None, for √(2 − 2 · similarity).

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> negatives = Batch(embeddings, labels).negatives
        >>> near = negatives.keep(negatives.similarity > 0.9)
        >>> near.weight.sum(), near.mean(near.similarity)
        (tensor(2.), tensor(0.9600))
    """

    def __init__(
        self, similarity: Tensor, weight: Tensor, columns: Tensor, distance: Tensor | None = None
    ) -> None:
        self.similarity = similarity
        self.weight = weight
        self.columns = columns
        self._custom_distance = distance
        self._derived: dict[str, Tensor] = {}  # shared by all weightings of these slots

    @classmethod
    def gathered(
        cls, similarity: Tensor, distance: Tensor | None, slots: Tensor, weight: Tensor, columns: Tensor
    ) -> "Pairs":
        """Make pairs from some columns of larger matrices, keeping their gradients.

        Args:
            similarity: B × M similarities.
            distance: B × M custom distances, or None.
            slots: The B × K indices to take from both.
            weight: The new pairs' B × K weights.
            columns: The new pairs' B × K references.

        Returns:
            Pairs in B × K slots.
        """
        with torch.enable_grad():
            distance = None if distance is None else distance.gather(1, slots)
            return cls(similarity.gather(1, slots), weight, columns, distance)

    @property
    def distance(self) -> Tensor:
        """The B × K distances, with gradients. At distance 0 the gradient is 0."""
        if self._custom_distance is not None:
            return self._custom_distance
        if not self._derived:
            with torch.enable_grad():  # a miner may ask first, under no_grad
                self._derived["distance"] = distances(self.similarity)
        return self._derived["distance"]

    @property
    def squared_distance(self) -> Tensor:
        """The B × K values of d², with the sign of d if a custom distance is negative."""
        return (
            affine(self.similarity, -2, 2)
            if self._custom_distance is None
            else self._custom_distance * self._custom_distance.abs()
        )

    def weighted(self, weight: Tensor) -> "Pairs":
        """Replace the weights.

        Args:
            weight: The new B × K weights.

        Returns:
            The same slots with those weights.
        """
        pairs = Pairs(self.similarity, weight, self.columns, self._custom_distance)
        pairs._derived = self._derived
        return pairs

    def keep(self, condition: Tensor) -> "Pairs":
        """Leave out the pairs that fail a condition.

        Args:
            condition: Booleans, or zeros and ones, that broadcast to B × K.

        Returns:
            The same slots, with weight 0 where `condition` is false.
        """
        return self.weighted(self.weight * condition)

    def take(self, slots: Tensor) -> "Pairs":
        """Pick slots from each anchor's row, as `torch.gather` does.

        Args:
            slots: B × N indices from 0 to K − 1. They index slots, not references.

        Returns:
            Pairs in B × N slots, with the weights that they had.
        """
        weight, columns = self.weight.gather(1, slots), self.columns.gather(1, slots)
        return self.gathered(self.similarity, self._custom_distance, slots, weight, columns)

    def draw(self, count: int, probabilities: Tensor | None = None) -> "Pairs":
        """Sample each anchor's pairs with replacement, from torch's global generator.

        Args:
            count: The number of draws for each anchor.
            probabilities: B × K, unnormalised, which multiply the weights. Defaults to None, for the
                weights alone.

        Returns:
            Pairs in B × `count` slots, which are empty for an anchor that has nothing to draw.
        """
        cumulative = (self.weight if probabilities is None else self.weight * probabilities).cumsum(1)
        total = cumulative[:, -1:]
        points = (
            1 - torch.rand(len(cumulative), count, dtype=cumulative.dtype, device=cumulative.device)
        ) * total
        slots = torch.searchsorted(cumulative, points).clamp_(max=cumulative.shape[1] - 1)
        return self.take(slots).keep(total > 0)

    def distinct(self) -> "Pairs":
        """Return these pairs with every repeat of an anchor and a reference left out."""
        if self.columns.shape[1] == 1:
            return self
        columns, order = self.columns.masked_fill(self.weight == 0, -1).sort(1)
        return self.take(order).keep(columns.diff(dim=1, prepend=columns[:, :1] - 1) != 0)

    def masked(self, scale: float = 1.0) -> Tensor:
        """Mask the similarities for a maximum or a softmax. The weights must be 0 or 1.

        Args:
            scale: The factor on the similarities. Defaults to 1.0.

        Returns:
            The B × K scaled similarities, detached, with a huge negative number in empty slots.
        """
        return affine(self.weight, MASK_VALUE, -MASK_VALUE).add_(self.similarity.detach(), alpha=scale)

    def sort_key(self, sign: float = 1.0) -> Tensor:
        """Rank each anchor's pairs, without the ties that 1 − d²/2 makes of tiny custom distances.

        Args:
            sign: 1 to give the nearest pair the largest key, or −1 the farthest. Defaults to 1.0.

        Returns:
            B × K detached keys, which are lowest in empty slots. The weights must be 0 or 1.
        """
        if self._custom_distance is None:
            return self.masked(sign)
        return affine(self.weight, MASK_VALUE, -MASK_VALUE).sub_(self._custom_distance.detach(), alpha=sign)

    def total(self, values: Tensor) -> Tensor:
        """Sum values over the pairs.

        Args:
            values: B × K, finite in empty slots too.

        Returns:
            The weighted sum, a scalar.
        """
        return (self.weight * values).sum()

    def mean(self, values: Tensor) -> Tensor:
        """Average values over the pairs.

        Args:
            values: B × K, finite in empty slots too.

        Returns:
            The weighted sum over the total weight, or over 1 if that is less. Without pairs, it is 0.
        """
        return self.total(values) / self.weight.sum().clamp(min=1)
