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
    """Σ weight · term, over terms that share the batch's one similarity matrix.

    A term without a weight has weight 1. The miner goes to the terms that take one. The parts are each
    term before weighting, under its name, and its own parts as `name/part`.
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
        return next((term.proxies for term in self._losses.values() if term.proxies is not None), None)

    def can_use(self, miner: Miner | None) -> bool:
        return any(term.can_use(miner) for term in self._losses.values())

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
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
