"""More pairs than fit in a batch."""

import torch
from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.mining.batch import Batch, Past
from metriclab.ranges import require_count


class CrossBatchMemory(nn.Module):
    """The last `size` embeddings, as further references for each batch (Wang et al., 2020).

    Gradients reach only the current batch. The `state_dict` holds the whole state.
    """

    unit: Tensor
    labels: Tensor
    rows: Tensor

    def __init__(self, size: int, embedding_dim: int) -> None:
        super().__init__()
        self.size = require_count("size", size)
        self.register_buffer("unit", torch.zeros(size, require_count("embedding_dim", embedding_dim)))
        self.register_buffer("labels", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("rows", torch.zeros(size, dtype=torch.int64))
        self.seen = 0  # kept on the host, so that slicing by it never waits for a GPU

    def forward(self, embeddings: Tensor, labels: Tensor, rows: Tensor) -> Batch:
        """The batch against itself and the memory, which it then joins. `rows` identify its B images."""
        if embeddings.shape[1:] != self.unit.shape[1:] or rows.shape != embeddings.shape[:1]:
            raise InputError(
                f"This memory needs B × {self.unit.shape[1]} embeddings and B rows, "
                f"not shapes {tuple(embeddings.shape)} and {tuple(rows.shape)}."
            )
        rows = rows.to(self.rows)
        filled = slice(min(self.seen, self.size))
        past = Past(self.unit[filled], self.labels[filled].clone(), rows[:, None] == self.rows[filled])
        batch = Batch(embeddings, labels, past)
        _ = batch.similarity  # takes its copy of the memory before the oldest entries are overwritten

        end = self.seen + len(rows)
        places = torch.arange(max(self.seen, end - self.size), end, device=rows.device) % self.size
        for store, new in (self.unit, batch.unit.detach()), (self.labels, batch.labels), (self.rows, rows):
            store.index_copy_(0, places, new[-self.size :].to(store.dtype))
        self.seen = end
        return batch

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.seen)

    def set_extra_state(self, state: Tensor) -> None:
        self.seen = int(state)
