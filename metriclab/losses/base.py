"""What a loss is, and its two kinds: those that compare samples and those that score classes."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.mining import AllMiner, Batch, Miner, as_miner
from metriclab.mining.geometry import full_precision, unit_length
from metriclab.range_checks import require_count


@dataclass(frozen=True)
class Score:
    """The scalar to minimise, and scalars to log beside it, which are detached here."""

    total: Tensor
    parts: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", {name: part.detach() for name, part in self.parts.items()})


class Loss(nn.Module):
    """Turns B × D embeddings and their B labels into a scalar."""

    takes_miner = False
    stands_alone = True  # false for a loss that is only a term to add to another

    @property
    def proxies(self) -> Tensor | None:
        """The learned classes × D vectors that stand for the classes, if the loss has any."""
        return None

    def can_use(self, miner: Miner | None) -> bool:
        """Whether `miner` would choose this loss's pairs."""
        return self.takes_miner

    def forward(self, embeddings: Tensor, labels: Tensor, miner: Miner | None = None) -> Tensor:
        miner = as_miner(miner) if isinstance(miner, nn.Module) else miner
        return self.score(Batch(embeddings, labels), miner).total

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
        raise NotImplementedError


class PairLoss(Loss):
    """A loss over the pairs or triplets that a miner chooses: by default, all of them."""

    takes_miner = True

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
        with full_precision(batch.embeddings.device):
            return self.measure(batch, AllMiner() if miner is None else miner)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        raise NotImplementedError


class ClassLoss(Loss):
    """A loss that scores each embedding against `weight`, one learned row for each label from 0 to C − 1."""

    def __init__(self, num_classes: int, embedding_dim: int) -> None:
        super().__init__()
        self.num_classes = require_count("num_classes", num_classes)
        self.embedding_dim = require_count("embedding_dim", embedding_dim)
        # Rows start near unit length, since longer ones would change direction too slowly in a short run.
        self.weight = nn.Parameter(torch.randn(num_classes, embedding_dim) * embedding_dim**-0.5)

    @property
    def proxies(self) -> Tensor:
        return self.weight

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
        name, dim = type(self).__name__, batch.embeddings.shape[1]
        if miner is not None:
            raise InputError(
                f"{name} scores classes, not pairs, so it cannot use a miner. Leave the miner out."
            )
        if batch.distance is not None:
            raise InputError(
                f"{name} scores classes on the unit sphere, so it cannot use a replaced distance. "
                "Choose a loss on pairs or triplets, or leave the distance out."
            )
        if dim != self.embedding_dim:
            raise InputError(f"{name} has embedding_dim={self.embedding_dim}, but the embeddings have {dim}.")
        require_classes(batch.labels, self.num_classes)
        with full_precision(batch.embeddings.device):
            return self.measure(batch)

    def measure(self, batch: Batch) -> Score:
        raise NotImplementedError

    def cosines(self, batch: Batch, scale: float = 1.0) -> Tensor:
        """B × C: the cosine of each embedding with each class's row, times `scale`."""
        unit, proxies = batch.unit, unit_length(self.weight.to(batch.unit.dtype))
        return torch.addmm(unit.new_zeros(()), unit, proxies.T, beta=0, alpha=scale)


def require_classes(labels: Tensor, count: int) -> None:
    """Refuse labels outside 0..count − 1. A GPU is spared the sync, as indexing fails there."""
    if labels.is_cpu and labels.numel():
        low, high = map(int, labels.aminmax())
        if low < 0 or high >= count:
            raise InputError(
                f"Label {low if low < 0 else high} is not a class: number them from 0 to {count - 1}."
            )
