"""What the processes of a run on many devices do together. With one process, each is a plain call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor, distributed, nn

from metriclab.console import progress_bar
from metriclab.errors import InputError, RunError
from metriclab.models.batches import Inputs, embed, infer

T = TypeVar("T")
PRECISIONS = {torch.float32: "32-true", torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed"}
_DTYPES = {name: dtype for dtype, name in PRECISIONS.items()}


@dataclass(frozen=True)
class Rank:
    """This process's device, precision and index among the run's processes."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        dtype = _DTYPES.get(trainer.precision, torch.float32)
        return cls(trainer.strategy.root_device, dtype, trainer.global_rank, trainer.world_size)

    @property
    def is_global_zero(self) -> bool:
        return self.index == 0

    def shard(self, length: int) -> slice:
        """The positions, out of `length`, that this rank works on. Shards are in rank order, unpadded."""
        return slice(length * self.index // self.count, length * (self.index + 1) // self.count)

    def all_gather(self, value: T) -> list[T]:
        """Each rank's `value`."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank alone. All ranks get its result, or its expected error."""
        outcome: list[Any] = [None]
        if self.is_global_zero:
            try:
                outcome = [action()]
            except (InputError, RunError) as error:
                outcome = [error]
        if self.count > 1:
            distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError | RunError):
            raise outcome[0]
        return outcome[0]

    def infer(self, network: nn.Module, inputs: Tensor) -> Tensor:
        """The network's output in evaluation mode for the global batch, of which `inputs` is a shard."""
        self._broadcast_buffers(network)
        return self._concatenated(infer(network, inputs, self.dtype))

    def embed(self, network: nn.Module, inputs: Inputs, rows: np.ndarray, title: str | None = None) -> Tensor:
        """The network's output for all `rows`, on every rank, each having computed its shard."""
        self._broadcast_buffers(network)
        rows = rows[self.shard(len(rows))]
        if not len(rows):
            return self._concatenated(None)
        with progress_bar(title) as progress:
            return self._concatenated(embed(network, inputs, rows, self.device, self.dtype, progress))

    def _concatenated(self, local: Tensor | None) -> Tensor:
        if self.count == 1 and local is not None:
            return local
        parts = self.all_gather(local if local is None else local.cpu())
        return torch.cat([part for part in parts if part is not None]).to(self.device)

    def _broadcast_buffers(self, network: nn.Module) -> None:
        """Unsynchronised BatchNorm statistics differ by rank, and the first rank's are those saved."""
        if self.count > 1:
            for buffer in network.buffers():
                distributed.broadcast(buffer, 0)
