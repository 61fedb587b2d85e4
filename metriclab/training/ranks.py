"""What the processes of a run on many devices do together. With one process, each is a plain call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed, nn

from metriclab.console import progress_bar
from metriclab.errors import InputError, RunError
from metriclab.models.inputs import Inputs, embed, infer

T = TypeVar("T")


@dataclass(frozen=True)
class Rank:
    """This process's place among the run's processes."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    index: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, length: int) -> np.ndarray:
        """The positions, out of `length`, that this rank works on. Shares are in rank order, unpadded."""
        return np.array_split(np.arange(length), self.count)[self.index]

    def everyone(self, value: T) -> list[T]:
        """Each rank's `value`."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def first_does(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank alone. All ranks get its result, or its expected error."""
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [action()]
            except (InputError, RunError) as error:
                outcome = [error]
        if self.count > 1:
            distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError | RunError):
            raise outcome[0]
        return outcome[0]

    def gather(self, embeddings: Tensor) -> Tensor:
        """The global batch, with gradients for this rank's rows.

        Every rank then computes the whole loss. DDP averages gradients over the ranks, which is right for
        the loss's own weights, and which the factor below undoes for the network's.
        """
        if self.count == 1:
            return embeddings
        parts = [torch.empty_like(embeddings) for _ in range(self.count)]
        distributed.all_gather(parts, embeddings.detach().contiguous())
        if embeddings.requires_grad:
            embeddings.register_hook(lambda gradient: gradient * self.count)
        parts[self.index] = embeddings
        return torch.cat(parts)

    def fix_order_of_sums(self, model: Any) -> None:
        """Make a CPU run on three or more ranks repeatable. `model` is the network as DDP wraps it.

        DDP rearranges its gradients after a process's first step, and gloo adds the ranks' terms in an order
        that depends on their place. A resumed run would round differently.
        """
        if self.count > 2 and self.device.type == "cpu":
            model.register_comm_hook(self.count, _mean_in_rank_order)

    def infer(self, network: nn.Module, inputs: Tensor) -> Tensor:
        """The network's output in evaluation mode for the global batch, of which `inputs` is a share."""
        self._share_statistics(network)
        return self.gather(infer(network, inputs, self.dtype))

    def embed(self, network: nn.Module, inputs: Inputs, rows: np.ndarray, title: str | None = None) -> Tensor:
        """The network's output for all `rows`, on every rank, each having computed its share."""
        self._share_statistics(network)
        rows, mine = rows[self.share(len(rows))], None
        if len(rows):
            with progress_bar(title) as progress:
                mine = embed(network, inputs, rows, self.device, self.dtype, progress)
        if self.count == 1 and mine is not None:
            return mine
        parts = self.everyone(mine if mine is None else mine.cpu())
        return torch.cat([part for part in parts if part is not None]).to(self.device)

    def _share_statistics(self, network: nn.Module) -> None:
        """Unsynchronised BatchNorm statistics differ by rank, and the first rank's are those saved."""
        if self.count > 1:
            for buffer in network.buffers():
                distributed.broadcast(buffer, 0)


def _mean_in_rank_order(count: int, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    parts = [torch.empty_like(bucket.buffer()) for _ in range(count)]
    distributed.all_gather(parts, bucket.buffer())
    mean: torch.futures.Future[Tensor] = torch.futures.Future()
    mean.set_result(reduce(torch.add, parts) / count)
    return mean
