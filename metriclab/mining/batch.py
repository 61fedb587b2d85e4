"""One step's embeddings, and all that losses and miners derive from them."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from metriclab.errors import InputError
from metriclab.mining.counting import count_triplets
from metriclab.mining.distance import Distance, compare
from metriclab.mining.geometry import at_least_float32, cosines, full_precision, unit_length
from metriclab.mining.pairs import Pairs

# Below this many references, finding the columns of a class costs more than it saves.
MIN_REFERENCES_FOR_SPARSE = 48


@dataclass(frozen=True)
class MemorySnapshot:
    """The N embeddings of earlier steps that a `CrossBatchMemory` adds to a batch."""

    points: Tensor  # N × D, as in `Batch.points`
    labels: Tensor  # N
    is_same_sample: Tensor  # B × N: true where both show the same image


class Batch:
    """One step's embeddings and labels, with the similarities and pairs that losses and miners read.

    Its B embeddings are the anchors. They are compared with M references: the batch itself, followed by the
    cross-batch memory if there is one. Everything is computed once, on first use, in float32 (float64 for
    float64 embeddings). It carries gradients even if that first use is under `torch.no_grad`.

    Args:
        embeddings: B × D, as the model gave them.
        labels: B integers.
        memory: Further references, which a `CrossBatchMemory` supplies. Defaults to None.
        rows: The B samples' indices in the data set, for a loss or miner that wants them. Defaults to None.
        step: The training step, likewise. Defaults to 0.
        distance: A function from B × D anchors and M × D references, not normalised, to B × M values, smaller
            being nearer. Defaults to None, for the Euclidean distance between unit-length embeddings.

    Attributes:
        reference_labels: The M references' labels.

    Raises:
        InputError: If the batch is empty, the shapes do not match, or the labels are not integers.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch
        >>> embeddings = torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.8, 0.6], [0.0, 1.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> batch = Batch(embeddings, labels)
        >>> batch.similarity[0]
        tensor([1.0000, 0.6000, 0.8000, 0.0000])
        >>> batch.as_matrix(batch.negatives)[0]
        tensor([0., 0., 1., 1.])
    """

    def __init__(
        self,
        embeddings: Tensor,
        labels: Tensor,
        memory: MemorySnapshot | None = None,
        *,
        rows: Tensor | None = None,
        step: int = 0,
        distance: Distance | None = None,
    ) -> None:
        if embeddings.ndim != 2 or 0 in embeddings.shape or labels.shape != embeddings.shape[:1]:
            raise InputError(
                "A batch needs B × D embeddings and B labels, with B and D at least 1, "
                f"not shapes {tuple(embeddings.shape)} and {tuple(labels.shape)}."
            )
        if labels.is_floating_point():
            raise InputError(f"Labels must be integers, not {labels.dtype}. Number the classes first.")
        if rows is not None and rows.shape != labels.shape:
            raise InputError(f"A batch of {len(labels)} needs as many rows, not shape {tuple(rows.shape)}.")
        self.embeddings = at_least_float32(embeddings)
        self.labels = labels.to(embeddings.device, torch.int64).contiguous()
        self.memory, self.rows, self.step, self.distance = memory, rows, step, distance
        self.reference_labels = self.labels if memory is None else torch.cat([self.labels, memory.labels])
        # A shape that depends on the data costs a GPU a sync, so there the positives get all M slots.
        self._compact = embeddings.is_cpu and len(self.reference_labels) >= MIN_REFERENCES_FOR_SPARSE

    @cached_property
    def unit(self) -> Tensor:
        """The B × D embeddings at unit length. A row of zeros stays as it is."""
        with torch.enable_grad():
            return unit_length(self.embeddings)

    @property
    def points(self) -> Tensor:
        """The B × D vectors that are compared: `unit`, or `embeddings` under a custom distance."""
        return self.unit if self.distance is None else self.embeddings

    @cached_property
    def references(self) -> Tensor:
        """The M × D references, detached: `points`, followed by those of the memory."""
        current = self.points.detach()
        return current if self.memory is None else torch.cat([current, self.memory.points.to(current.dtype)])

    @property
    def similarity(self) -> Tensor:
        """The B × M values of 1 − d²/2, which are the cosines unless the distance is a custom one."""
        return self._matrices[0]

    @cached_property
    def _matrices(self) -> tuple[Tensor, Tensor | None]:
        """The similarities, and the distances if they do not follow from those."""
        with torch.enable_grad(), full_precision(self.embeddings.device):
            if self.distance is None:
                return cosines(self.unit, self.references), None
            return compare(self.distance, self.embeddings, self.references[len(self.labels) :])

    @cached_property
    def positives(self) -> Pairs:
        """Each anchor's pairs with its class, in column order, without itself and its older copies."""
        size = len(self.labels)
        if self._compact:
            columns, occupied = self._same_class_columns
            occupied = occupied & (columns != torch.arange(size).unsqueeze(1))
            pairs = Pairs.gathered(*self._matrices, columns, occupied.to(self.similarity.dtype), columns)
        else:
            pairs = self.negatives.weighted((1 - self.negatives.weight).fill_diagonal_(0))
        if self.memory is None:
            return pairs
        return pairs.keep(
            ~torch.nn.functional.pad(self.memory.is_same_sample, (size, 0)).gather(1, pairs.columns)
        )

    @cached_property
    def negatives(self) -> Pairs:
        """Each anchor's pairs with the references of other classes, in B × M slots."""
        similarity, distance = self._matrices
        if self._compact:
            weight = torch.ones_like(similarity).scatter_(1, self._same_class_columns[0], 0.0)
        else:
            weight = (self.labels.unsqueeze(1) != self.reference_labels).to(similarity.dtype)
        columns = torch.arange(weight.shape[1], device=weight.device).expand_as(weight)
        return Pairs(similarity, weight, columns, distance)

    def with_positives(self, positives: Pairs) -> "Batch":
        """Narrow the positives that a miner will see, as `LMNNLoss` does to its target neighbours.

        Args:
            positives: Some of this batch's `positives`.

        Returns:
            A shallow copy of the batch with those positives, and the same negatives.
        """
        narrowed = copy(self)
        narrowed.positives, narrowed.negatives = positives, self.negatives
        return narrowed

    def as_matrix(self, pairs: Pairs) -> Tensor:
        """Lay pairs out by anchor and reference, to look at a miner's choice.

        Args:
            pairs: Pairs of this batch.

        Returns:
            A B × M matrix of how many times each pair counts.
        """
        return torch.zeros_like(self.similarity).scatter_add_(1, pairs.columns, pairs.weight)

    def diagnostics(self) -> dict[str, Tensor]:
        """Measure whether the batch can teach anything, and whether its embeddings have collapsed.

        | Name | What it is |
        |---|---|
        | `usable_anchors` | The fraction of anchors with both a positive and a negative |
        | `hard_triplets` | The fraction of triplets whose negative is nearer than their positive |
        | `positive_distance`, `negative_distance` | The mean distance of each kind of pair |
        | `effective_rank` | exp of the entropy of the singular values of `unit`, scaled to sum to 1 |

        Returns:
            Detached scalars under these names.
        """
        positives, negatives = self.positives, self.negatives
        usable = (positives.weight.amax(1) * negatives.weight.amax(1)).mean()
        spectrum = torch.linalg.svdvals(self.unit.detach().nan_to_num())
        fractions = spectrum / spectrum.sum().clamp(min=1e-12)
        hard = count_triplets(positives, negatives, positives.distance.detach())[0].weight.sum()
        triplets = (positives.weight.sum(1) * negatives.weight.sum(1)).sum()
        return {
            "usable_anchors": usable,
            "hard_triplets": hard / triplets.clamp(min=1),  # a fraction, so comparable across steps
            "positive_distance": positives.mean(positives.distance.detach()),
            "negative_distance": negatives.mean(negatives.distance.detach()),
            "effective_rank": torch.special.entr(fractions).sum().exp(),
        }

    @cached_property
    def _same_class_columns(self) -> tuple[Tensor, Tensor]:
        """The columns of each anchor's class, padded with the last of them, and which are not padding."""
        labels, order = self.reference_labels.sort(stable=True)
        anchors = self.labels.unsqueeze(1)
        start, end = torch.searchsorted(labels, anchors), torch.searchsorted(labels, anchors, right=True)
        positions = start + torch.arange(int((end - start).max()))
        return order.take(positions.minimum(end - 1)), positions < end
