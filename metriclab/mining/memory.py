"""Cross-batch memory (XBM), which gives more pairs than fit in a batch."""

from typing import Any

import torch
from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.mining.batch import Batch, MemorySnapshot
from metriclab.mining.distance import Distance
from metriclab.range_checks import require_count


class CrossBatchMemory(nn.Module):
    """A queue of recent embeddings, with which each batch is also compared (XBM, Wang et al., 2020).

    Use it with a loss on pairs or triplets, for more negatives than fit in a batch. Gradients reach only the
    current batch, and a sample is never paired with an older copy of itself. The `state_dict` holds the whole
    state. `MetricModule(memory=N)` makes and feeds one for you.

    Args:
        size: How many embeddings it keeps, at least 1.
        embedding_dim: Their width. Defaults to None, with which the first batch or a loaded state sets it.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.mining import CrossBatchMemory
        >>> memory, labels = CrossBatchMemory(size=100), torch.tensor([0, 0, 1, 1])
        >>> first = memory(torch.eye(4), labels, rows=torch.arange(4))
        >>> second = memory(torch.eye(4), labels, rows=torch.arange(4, 8))
        >>> first.similarity.shape, second.similarity.shape
        (torch.Size([4, 4]), torch.Size([4, 8]))
    """

    unit: Tensor  # each batch's `points`
    labels: Tensor
    rows: Tensor

    def __init__(self, size: int, embedding_dim: int | None = None) -> None:
        super().__init__()
        self.size = require_count("size", size)
        width = 0 if embedding_dim is None else require_count("embedding_dim", embedding_dim)
        self.register_buffer("unit", torch.zeros(size, width))
        self.register_buffer("labels", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("rows", torch.zeros(size, dtype=torch.int64))
        self.seen = 0  # kept on the host, so that slicing by it never waits for a GPU
        self.register_load_state_dict_pre_hook(_take_stored_width)

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        rows: Tensor,
        *,
        step: int = 0,
        distance: Distance | None = None,
    ) -> Batch:
        """Make a `Batch` whose references include the memory, and then add the embeddings to the memory.

        Args:
            embeddings: B × D, as the model gave them.
            labels: B integers.
            rows: The B samples' indices in the data set, by which older copies are recognised.
            step: The training step. Defaults to 0.
            distance: A custom distance, as for `Batch`. What is stored depends on it, so give the same one at
                every step. Defaults to None.

        Returns:
            The batch, to pass to a loss's `score`.

        Raises:
            InputError: If D is not the memory's width, or the shapes do not match.
        """
        if not self.unit.shape[1] and embeddings.ndim == 2:
            self.unit = self.unit.new_zeros(self.size, embeddings.shape[1])
        if embeddings.shape[1:] != self.unit.shape[1:] or rows.shape != embeddings.shape[:1]:
            raise InputError(
                f"This memory needs B × {self.unit.shape[1]} embeddings and B rows, "
                f"not shapes {tuple(embeddings.shape)} and {tuple(rows.shape)}."
            )
        given, rows, used = rows, rows.to(self.rows), slice(min(self.seen, self.size))
        snapshot = MemorySnapshot(
            self.unit[used], self.labels[used].clone(), rows[:, None] == self.rows[used]
        )
        batch = Batch(embeddings, labels, snapshot, rows=given, step=step, distance=distance)
        _ = batch.references  # takes its copy of the memory before the oldest entries are overwritten

        end = self.seen + len(rows)
        positions = torch.arange(max(self.seen, end - self.size), end, device=rows.device) % self.size
        for store, new in (self.unit, batch.points.detach()), (self.labels, batch.labels), (self.rows, rows):
            store.index_copy_(0, positions, new[-self.size :].to(store.dtype))
        self.seen = end
        return batch

    def get_extra_state(self) -> Tensor:
        """Return the number of embeddings seen so far, for `state_dict`."""
        return torch.tensor(self.seen)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the number of embeddings seen so far, for `load_state_dict`."""
        self.seen = int(state)


def _take_stored_width(memory: CrossBatchMemory, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    stored = state.get(f"{prefix}unit")
    if stored is not None and 0 in (stored.shape[1], memory.unit.shape[1]):
        memory.unit = memory.unit.new_zeros(memory.size, stored.shape[1])
