"""Weighted pairs, one row of them for each anchor."""

import torch
from torch import Tensor

from metriclab.mining.geometry import affine, distances

# Stands for infinity where that would make a NaN. A power of two, so that FAR − FAR is exactly 0.
FAR = 2.0**100


class Pairs:
    """Pairs in B × K slots: slot (a, k) pairs anchor a with reference `columns[a, k]`.

    `weight` says how many times each pair counts, and is 0 in an empty slot. Empty slots keep every
    shape independent of the data, so that a GPU never has to wait for the host. `similarity` and
    `distance` carry gradients; `weight` does not.
    """

    def __init__(self, similarity: Tensor, weight: Tensor, columns: Tensor) -> None:
        self.similarity = similarity
        self.weight = weight
        self.columns = columns
        self._derived: dict[str, Tensor] = {}  # shared by all weightings of these slots

    @property
    def distance(self) -> Tensor:
        if not self._derived:
            with torch.enable_grad():  # a miner may ask first, under no_grad
                self._derived["distance"] = distances(self.similarity)
        return self._derived["distance"]

    @property
    def squared_distance(self) -> Tensor:
        return affine(self.similarity, -2, 2)

    def weighted(self, weight: Tensor) -> "Pairs":
        """The same slots with other weights."""
        pairs = Pairs(self.similarity, weight, self.columns)
        pairs._derived = self._derived
        return pairs

    def keep(self, condition: Tensor) -> "Pairs":
        """The pairs for which `condition`, which broadcasts to B × K, holds."""
        return self.weighted(self.weight * condition)

    def take(self, slots: Tensor) -> "Pairs":
        """The pairs in the B × N `slots`."""
        with torch.enable_grad():
            similarity = self.similarity.gather(1, slots)
        return Pairs(similarity, self.weight.gather(1, slots), self.columns.gather(1, slots))

    def draw(self, count: int, odds: Tensor | None = None) -> "Pairs":
        """`count` draws for each anchor, with replacement: uniform, or in proportion to B × K `odds`."""
        running = (self.weight if odds is None else self.weight * odds).cumsum(1)
        total = running[:, -1:]
        points = (1 - torch.rand(len(running), count, dtype=running.dtype, device=running.device)) * total
        slots = torch.searchsorted(running, points).clamp_(max=running.shape[1] - 1)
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

    def total(self, values: Tensor) -> Tensor:
        """The weighted sum of B × K `values`."""
        return (self.weight * values).sum()

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean of B × K `values`; without pairs, a zero that back-propagates."""
        return self.total(values) / self.weight.sum().clamp(min=1)
