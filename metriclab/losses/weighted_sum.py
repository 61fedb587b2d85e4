"""Weighted sums of losses."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.losses.adapters import as_loss
from metriclab.losses.base import Loss, Score
from metriclab.mining import Batch, Miner
from metriclab.range_checks import require_choice, require_within


class WeightedSum(Loss):
    """A weighted sum of losses, which share the batch's one similarity matrix.

    Use it to combine a pair loss with one that scores classes, or to add a regulariser. It is called like any
    other loss, and hands the miner to the terms that take one. It logs each term before weighting as `NAME`,
    and that term's parts as `NAME/PART`.

    Args:
        terms: The losses by name. Each may be anything that `as_loss` takes.
        weights: Weights of at least 0, by name. A term that has none gets 1. Defaults to None.

    Raises:
        InputError: If a weight is negative or names no term, or if all weights are 0.

    Examples:
        >>> import torch
        >>> from metriclab.losses import SupConLoss, WeightedSum, WeightedTripletLoss
        >>> from metriclab.mining import Batch
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> loss = WeightedSum({"triplet": WeightedTripletLoss(), "supcon": SupConLoss()}, {"supcon": 0.1})
        >>> list(loss.score(Batch(embeddings, labels)).parts)
        ['triplet', 'triplet/active_triplets', 'supcon']
    """

    def __init__(self, terms: Mapping[str, nn.Module], weights: Mapping[str, float] | None = None) -> None:
        super().__init__()
        weights = weights or {}
        for name in weights:
            require_choice("loss term", name, terms)
        self.weights = {
            name: require_within(f"The weight of '{name}'", weights.get(name, 1.0)) for name in terms
        }
        if not any(self.weights.values()):
            raise InputError("A sum of losses needs at least one term with a weight above 0.")
        self.terms = nn.ModuleDict({name: as_loss(term) for name, term in terms.items()})
        self.takes_miner = any(term.takes_miner for term in self._losses.values())

    @property
    def _losses(self) -> dict[str, Loss]:
        return {name: as_loss(term) for name, term in self.terms.items()}

    @property
    def proxies(self) -> Tensor | None:
        """The C × D class vectors of the first term that has any, or None."""
        return next((term.proxies for term in self._losses.values() if term.proxies is not None), None)

    def can_use(self, miner: Miner | None) -> bool:
        """Tell whether any term can use `miner`."""
        return any(term.can_use(miner) for term in self._losses.values())

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
        """Score every term on the batch, and add them up.

        Args:
            batch: The embeddings and their labels.
            miner: For the terms that can use it. Defaults to None.

        Returns:
            The weighted sum, with the terms and their parts as its parts.

        Raises:
            InputError: If there is a miner and no term can use it.
        """
        if miner is not None and not self.can_use(miner):
            raise InputError(
                "No term of this sum takes pairs or triplets, so it cannot use a miner. Leave it out."
            )
        weighted = []
        parts: dict[str, Tensor] = {}
        for name, term in self._losses.items():
            score = term.score(batch, miner if term.can_use(miner) else None)
            weighted.append(self.weights[name] * score.total)
            parts |= {name: score.total} | {f"{name}/{key}": part for key, part in score.parts.items()}
        return Score(torch.stack(weighted).sum(), parts)
