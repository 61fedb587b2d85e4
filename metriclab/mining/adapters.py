"""The adapter for third-party miners, which return indices as pytorch-metric-learning's do."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.mining.batch import Batch
from metriclab.mining.geometry import full_precision
from metriclab.mining.pairs import Pairs
from metriclab.mining.selection import ChosenPairs, ChosenTriplets, Miner, Selection


@dataclass
class MinerAdapter:
    """Calls `miner(embeddings, labels)`, with `ref_emb` and `ref_labels` too if the batch has a memory."""

    miner: Callable[..., tuple[Tensor, ...]]

    def __call__(self, batch: Batch) -> Selection:
        """Turn the miner's indices into a selection."""
        negatives = batch.negatives
        positives = negatives.weighted(batch.as_matrix(batch.positives))  # a slot for every reference
        indices = self.indices(batch, with_memory=batch.memory is not None)
        if len(indices) == 3:
            return ChosenTriplets(
                _pairs_in_order(positives, *indices[:2]), _pairs_in_order(negatives, *indices[::2])
            )
        return ChosenPairs(_chosen_pairs(positives, *indices[:2]), _chosen_pairs(negatives, *indices[2:]))

    @torch.no_grad()
    def indices(self, batch: Batch, with_memory: bool = False) -> tuple[Tensor, ...]:
        """(anchors, positives, negatives), or (anchors, positives, anchors, negatives)."""
        embeddings, options = batch.embeddings, distance_option(self.miner, batch)
        if with_memory:
            if "ref_emb" not in parameters_of(self.miner):
                raise InputError(
                    f"{name_of(self.miner)} cannot see the memory. Give it ref_emb and ref_labels arguments."
                )
            embeddings = batch.points
            options |= {"ref_emb": batch.references, "ref_labels": batch.reference_labels}
        with full_precision(embeddings.device):
            indices = self.miner(embeddings, batch.labels, **options)
        if not isinstance(indices, tuple | list) or len(indices) not in (3, 4):
            raise InputError(
                f"{name_of(self.miner)} must return the indices (anchors, positives, negatives) "
                "or (anchors, positives, anchors, negatives)."
            )
        return tuple(torch.as_tensor(each, dtype=torch.int64, device=embeddings.device) for each in indices)


def _chosen_pairs(pairs: Pairs, anchors: Tensor, columns: Tensor) -> Pairs:
    chosen = torch.zeros_like(pairs.weight)
    chosen[anchors, columns] = 1
    return pairs.keep(chosen)


def _pairs_in_order(pairs: Pairs, anchors: Tensor, columns: Tensor) -> Pairs:
    """One slot for each (anchor, column), in their order."""
    counts = anchors.bincount(minlength=len(pairs.weight))
    occupied = torch.arange(max(int(counts.max()), 1), device=counts.device) < counts[:, None]
    slots = torch.zeros_like(occupied, dtype=torch.int64)
    slots[occupied] = columns[anchors.argsort(stable=True)]
    return pairs.take(slots).keep(occupied)


def name_of(component: object) -> str:
    """The name of a function, or of an object's class, for messages."""
    return getattr(component, "__name__", type(component).__name__)


def parameters_of(component: Any) -> Mapping[str, inspect.Parameter]:
    """The parameters of a function, or of a module's `forward`."""
    return inspect.signature(component.forward if isinstance(component, nn.Module) else component).parameters


def distance_option(component: Any, batch: Batch) -> dict[str, Any]:
    """The argument that hands a loss or miner the batch's distance, or none if it has that one already."""
    if batch.distance is None:
        return {}
    if "distance" in parameters_of(component):
        return {"distance": batch.distance}
    existing, probe = getattr(component, "distance", None), batch.embeddings.detach()
    ends = probe[:4], probe[-4:]
    if existing is batch.distance or (
        callable(existing) and existing(*ends).allclose(batch.distance(*ends), atol=1e-5, equal_nan=True)
    ):
        return {}
    raise InputError(
        f"{name_of(component)} would ignore the replaced distance. Build it with the same distance, "
        "or let it take an argument named distance."
    )


def as_miner(miner: Any) -> Miner | None:
    """Wrap a miner that returns indices, such as one of pytorch-metric-learning's, as a `Miner`.

    It then works with metriclab's losses on pairs and triplets. It also sees a cross-batch memory, for which
    it needs the arguments `ref_emb` and `ref_labels`. `MetricModule` and `metriclab.train` do this wrapping
    themselves.

    Args:
        miner: A callable from B × D embeddings and B labels to the indices (anchors, positives, negatives) or
            (anchors, positives, anchors, negatives). None and a function of a `Batch` are returned as they
            are.

    Returns:
        A function of a `Batch`, or None.

    Raises:
        InputError: If `miner` is a class, or cannot be called.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch, as_miner
        >>> miner = as_miner(lambda embeddings, labels: ([0], [1], [3]))
        >>> batch = Batch(torch.eye(4), torch.tensor([0, 0, 1, 1]))
        >>> [batch.as_matrix(pairs).nonzero().tolist() for pairs in miner(batch).pairs()]
        [[[0, 1]], [[0, 3]]]
    """
    if miner is None:
        return None
    if not callable(miner) or isinstance(miner, type):
        raise InputError(f"A miner must be an object that can be called, such as HardMiner(), not {miner!r}.")
    required = [
        p for p in parameters_of(miner).values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL
    ]
    return MinerAdapter(miner) if len(required) > 1 else miner
