"""The stream of training batches. The main process chooses rows; workers only decode and augment."""

import signal
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from metriclab.data.batches import ClassBalancedBatches
from metriclab.mining.stochastic_class import Embed
from metriclab.models.inputs import Inputs
from metriclab.training.ranks import Rank


class Sampler(Protocol):
    """Chooses the batches. It may read the model through `embed`, and remember what it is shown."""

    lag: int  # batch t is chosen after step t − lag

    def start(self, embed: Embed) -> None:
        """Called once, before the first step of a new run."""

    def choose(self, step: int, embed: Embed) -> np.ndarray:
        """Rows, n × batch size. The first line is trained on; any others are only embedded and observed."""

    def observe(self, rows: np.ndarray, embeddings: Tensor) -> None: ...
    def state_dict(self) -> dict[str, Tensor]: ...
    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


@dataclass
class ClassBalancedSampler:
    """Batches that depend only on the seed and the step."""

    batches: ClassBalancedBatches
    lag: int = 4

    def choose(self, step: int, embed: Embed) -> np.ndarray:
        return self.batches(step)[None]

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def start(self, embed: Embed) -> None: ...
    def observe(self, rows: np.ndarray, embeddings: Tensor) -> None: ...
    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


class Loaded(NamedTuple):
    rows: np.ndarray  # the global batch, as the sampler chose it
    inputs: tuple[Tensor, ...]  # this rank's share of each line


@dataclass(frozen=True)
class _Pieces(Dataset):
    inputs: Inputs

    def __getitem__(self, request: tuple[np.ndarray, list[tuple[int, ...]]]) -> Tensor:
        return self.inputs.load(*request)


class BatchStream:
    """The batches from step `done` to `max_steps`, the same for any number of workers and ranks."""

    def __init__(
        self, inputs: Inputs, sampler: Sampler, embed: Embed, rank: Rank, seed: int, workers: int
    ) -> None:
        self.inputs, self.sampler, self.embed, self.rank, self.seed = inputs, sampler, embed, rank, seed
        self.workers = workers if sampler.lag > 1 else 0  # with no lag there is nothing to load ahead
        self.steps = range(0)
        self.chosen: dict[int, np.ndarray] = {}  # chosen, and not yet trained on
        self.close: Callable[[], None] = lambda: None

    def __len__(self) -> int:  # without a length, Lightning would fetch a batch ahead of the lag
        return len(self.steps)

    def __iter__(self) -> Iterator[Loaded]:
        batches = self._batches()
        self.close = batches.close
        return batches

    def _batches(self) -> Generator[Loaded]:
        pieces, count = None, 0
        for step in self.steps:
            for ahead in range(step, min(step + self.sampler.lag, self.steps.stop)):
                if ahead not in self.chosen:
                    self.chosen[ahead] = self.sampler.choose(ahead, self.embed)
            if pieces is None:
                count = max(1, min(self.workers, self.chosen[step].shape[1] // self.rank.count))
                pieces = self._load(count)
            parts = [piece.to(self.rank.device, non_blocking=True) for piece in islice(pieces, count)]
            rows = self.chosen.pop(step)
            yield Loaded(rows, torch.cat(parts).chunk(len(rows)))

    def _load(self, count: int) -> Iterator[Tensor]:
        """Each batch in `count` pieces, one a worker, so that a short lag still keeps all workers busy."""
        if not self.workers:
            return (self.inputs.load(*request) for request in self._requests(count))
        loader = DataLoader(
            _Pieces(self.inputs),
            batch_size=None,
            sampler=self._requests(count),
            num_workers=count,
            prefetch_factor=self.sampler.lag - 1,
            pin_memory=self.rank.device.type == "cuda",
            worker_init_fn=_leave_signals_to_parent,
        )
        return iter(loader)

    def _requests(self, count: int) -> Iterator[tuple[np.ndarray, list[tuple[int, ...]]]]:
        for step in self.steps:
            rows = self.chosen[step]
            slots = np.arange(rows.size).reshape(rows.shape)[:, self.rank.share(rows.shape[1])].ravel()
            for piece in np.array_split(slots, count):
                yield rows.ravel()[piece], [(self.seed, step, slot, 1) for slot in piece.tolist()]

    def state_dict(self) -> dict[str, Any]:
        chosen = {step: torch.from_numpy(rows) for step, rows in self.chosen.items()}
        return {"chosen": chosen, "sampler": self.sampler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.chosen = {step: rows.numpy() for step, rows in state["chosen"].items()}
        self.sampler.load_state_dict(state["sampler"])


def _leave_signals_to_parent(worker: int) -> None:
    # A scheduler signals every process of a job, and the parent needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
