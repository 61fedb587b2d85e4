"""Weighted pairs, one row of them for each anchor."""

import torch
from torch import Tensor

from metriclab.mining.geometry import affine, distances

# This stands for infinity where that would make a NaN. It is a power of two, so that FAR − FAR is exactly 0.
FAR = 2.0**100


class Pairs:
    """Pairs in B × K slots: slot (a, k) pairs anchor a with reference `columns[a, k]`.

    `weight` says how many times each pair counts, and is 0 in an empty slot. Empty slots keep every
    shape independent of the data, so that a GPU never has to wait for the host. `similarity` and
    `distance` carry gradients; `weight` does not. Unless `distance` is given, it is √(2 − 2·similarity).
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
        """Pairs with the values that `similarity` and `distance` have in `slots`."""
        with torch.enable_grad():
            distance = None if distance is None else distance.gather(1, slots)
            return cls(similarity.gather(1, slots), weight, columns, distance)

    @property
    def distance(self) -> Tensor:
        if self._custom_distance is not None:
            return self._custom_distance
        if not self._derived:
            with torch.enable_grad():  # a miner may ask first, under no_grad
                self._derived["distance"] = distances(self.similarity)
        return self._derived["distance"]

    @property
    def squared_distance(self) -> Tensor:
        """d², with the sign of d if a replaced distance is negative."""
        return (
            affine(self.similarity, -2, 2)
            if self._custom_distance is None
            else self._custom_distance * self._custom_distance.abs()
        )

    def weighted(self, weight: Tensor) -> "Pairs":
        """The same slots with other weights."""
        pairs = Pairs(self.similarity, weight, self.columns, self._custom_distance)
        pairs._derived = self._derived
        return pairs

    def keep(self, condition: Tensor) -> "Pairs":
        """The pairs for which `condition`, which broadcasts to B × K, holds."""
        return self.weighted(self.weight * condition)

    def take(self, slots: Tensor) -> "Pairs":
        """The pairs in the B × N `slots`."""
        weight, columns = self.weight.gather(1, slots), self.columns.gather(1, slots)
        return self.gathered(self.similarity, self._custom_distance, slots, weight, columns)

    def draw(self, count: int, odds: Tensor | None = None) -> "Pairs":
        """`count` draws for each anchor, with replacement: uniform, or in proportion to B × K `odds`."""
        cumulative = (self.weight if odds is None else self.weight * odds).cumsum(1)
        total = cumulative[:, -1:]
        points = (
            1 - torch.rand(len(cumulative), count, dtype=cumulative.dtype, device=cumulative.device)
        ) * total
        slots = torch.searchsorted(cumulative, points).clamp_(max=cumulative.shape[1] - 1)
        return self.take(slots).keep(total > 0)

    def distinct(self) -> "Pairs":
        """Each pair once, however many slots hold it."""
        if self.columns.shape[1] == 1:
            return self
        columns, order = self.columns.masked_fill(self.weight == 0, -1).sort(1)
        return self.take(order).keep(columns.diff(dim=1, prepend=columns[:, :1] - 1) != 0)

    def masked(self, scale: float = 1.0) -> Tensor:
        """scale · similarity, detached, and −FAR in empty slots. The weights must be 0 or 1."""
        return affine(self.weight, FAR, -FAR).add_(self.similarity.detach(), alpha=scale)

    def sort_key(self, sign: float = 1.0) -> Tensor:
        """Values in the order of `masked(sign)`, without the ties that 1 − d²/2 makes of tiny distances."""
        if self._custom_distance is None:
            return self.masked(sign)
        return affine(self.weight, FAR, -FAR).sub_(self._custom_distance.detach(), alpha=sign)

    def total(self, values: Tensor) -> Tensor:
        """The weighted sum of B × K `values`."""
        return (self.weight * values).sum()

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean of B × K `values`; without pairs, a zero that back-propagates."""
        return self.total(values) / self.weight.sum().clamp(min=1)
