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
    """The value of a loss on one batch, with further values to log.

    Args:
        total: The scalar to minimise.
        parts: Scalars by name, which `MetricModule` logs as `train/NAME`. They are detached here. Defaults to
            none.

    Examples:
        >>> import torch
        >>> from metriclab.losses import Score
        >>> pull = torch.tensor(0.5, requires_grad=True)
        >>> Score(2 * pull, {"pull": pull}).parts
        {'pull': tensor(0.5000)}
    """

    total: Tensor
    parts: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", {name: part.detach() for name, part in self.parts.items()})


class Loss(nn.Module):
    """The base class of all losses, which turn B × D embeddings and their B labels into a scalar.

    To write a loss, derive from `PairLoss` or `ClassLoss` and define `measure`. Derive from this class, and
    define `score`, only for a loss that is neither.

    Attributes:
        takes_miner: Whether the loss scores pairs or triplets, and so can use a miner and a cross-batch
            memory.
        stands_alone: False for a loss that only serves as a term of a `WeightedSum`.
    """

    takes_miner = False
    stands_alone = True  # false for a loss that is only a term to add to another

    @property
    def proxies(self) -> Tensor | None:
        """The learned C × D vectors that stand for the classes, or None if the loss has none."""
        return None

    def can_use(self, miner: Miner | None) -> bool:
        """Tell whether a miner can choose this loss's pairs.

        Args:
            miner: A function of a `Batch`, or None.

        Returns:
            True if `score` would make use of `miner`.
        """
        return self.takes_miner

    def forward(self, embeddings: Tensor, labels: Tensor, miner: Miner | None = None) -> Tensor:
        """Compute the loss of a batch.

        Args:
            embeddings: B × D, of any length.
            labels: B integers.
            miner: One of `metriclab.mining`, or of pytorch-metric-learning. Defaults to None, with which all
                pairs count.

        Returns:
            A scalar in float32, or in float64 for float64 embeddings.

        Raises:
            InputError: If the shapes do not match, the labels are not integers, or the loss cannot use the
                miner.
        """
        miner = as_miner(miner) if isinstance(miner, nn.Module) else miner
        return self.score(Batch(embeddings, labels), miner).total

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
        """Compute the loss and its parts on a `Batch`, which may have a memory or a custom distance.

        Args:
            batch: The embeddings and their labels.
            miner: A function of a `Batch`. Defaults to None, with which all pairs count.

        Returns:
            The value to minimise, and the parts to log.
        """
        raise NotImplementedError


class PairLoss(Loss):
    """The base class of losses on the pairs or triplets that a miner chooses.

    A subclass defines `measure`. It then works with every miner, with a cross-batch memory and with a custom
    distance. Labels can be any integers. Try it with `check_loss`.

    Examples:
        >>> import torch
        >>> from metriclab.losses import PairLoss, Score
        >>> class CosineLoss(PairLoss):
        ...     def measure(self, batch, miner):
        ...         positives, negatives = miner(batch).pairs()
        ...         pull = positives.mean(1 - positives.similarity)
        ...         return Score(pull + negatives.mean(negatives.similarity.relu()), {"pull": pull})
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> CosineLoss()(embeddings, labels)
        tensor(1.0400)
    """

    takes_miner = True

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
        """Call `measure` with autocast off.

        Args:
            batch: The embeddings and their labels.
            miner: A function of a `Batch`. Defaults to None, which stands for `AllMiner`.

        Returns:
            What `measure` returns.
        """
        with full_precision(batch.embeddings.device):
            return self.measure(batch, AllMiner() if miner is None else miner)

    def measure(self, batch: Batch, miner: Miner) -> Score:
        """Compute the loss. This is the method that a subclass defines.

        Args:
            batch: The embeddings and their labels, in float32 or float64.
            miner: Never None. `miner(batch)` gives the `Selection` of pairs or triplets to score.

        Returns:
            The value and its parts. With nothing to score, the value must be a zero that back-propagates.
        """
        raise NotImplementedError


class ClassLoss(Loss):
    """The base class of proxy and classification losses, which learn one vector for each class.

    A subclass defines `measure`. It needs labels from 0 to C − 1, and takes no miner, memory or custom
    distance. Its weights must reach the optimizer, which `MetricModule` sees to.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.

    Attributes:
        weight: The C × D class vectors. They start at random, near unit length.

    Raises:
        InputError: If a size is not a whole number of at least 1.

    Examples:
        >>> import torch
        >>> from metriclab.losses import ClassLoss, Score
        >>> class Softmax(ClassLoss):
        ...     def measure(self, batch):
        ...         logits = self.cosines(batch, scale=10.0)
        ...         return Score(torch.nn.functional.cross_entropy(logits, batch.labels))
        >>> loss = Softmax(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    def __init__(self, num_classes: int, embedding_dim: int) -> None:
        super().__init__()
        self.num_classes = require_count("num_classes", num_classes)
        self.embedding_dim = require_count("embedding_dim", embedding_dim)
        # Rows start near unit length, since longer ones would change direction too slowly in a short run.
        self.weight = nn.Parameter(torch.randn(num_classes, embedding_dim) * embedding_dim**-0.5)

    @property
    def proxies(self) -> Tensor:
        """The C × D class vectors, which are `weight`."""
        return self.weight

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
        """Check the batch, and call `measure` with autocast off.

        Args:
            batch: B × D embeddings, and labels from 0 to C − 1.
            miner: Must be None, the default.

        Returns:
            What `measure` returns.

        Raises:
            InputError: If there is a miner or a custom distance, if D is not `embedding_dim` or, on a CPU, if
                a label is out of range.
        """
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
        """Compute the loss. This is the method that a subclass defines.

        Args:
            batch: The embeddings, in float32 or float64, and their labels from 0 to C − 1.

        Returns:
            The value and its parts.
        """
        raise NotImplementedError

    def cosines(self, batch: Batch, scale: float = 1.0) -> Tensor:
        """Compare each embedding with each class's vector.

        Args:
            batch: B × D embeddings.
            scale: The factor on the cosines. Defaults to 1.0.

        Returns:
            The B × C scaled cosines.
        """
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
