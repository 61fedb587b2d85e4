"""The stream of training batches. The main process chooses rows; workers only decode and augment."""

import gc
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from metriclab.data.batches import ClassBalancedBatches
from metriclab.errors import InputError
from metriclab.mining.stochastic_class import Embed
from metriclab.models.inputs import Inputs
from metriclab.training.ranks import Rank
from metriclab.training.signals import STOPS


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


Request = tuple[np.ndarray, list[tuple[int, ...]]]  # rows, and the seed of each one's augmentation


@dataclass(frozen=True)
class _Pieces(Dataset):
    inputs: Inputs

    def __getitem__(self, request: Request | None) -> Tensor | Exception | None:
        try:
            return self.inputs.load(*request) if request else None
        except (InputError, OSError) as error:
            return error  # raised in a worker, it would come back with a traceback in its message


class BatchStream:
    """The batches of `steps`, the same for any number of workers and ranks."""

    def __init__(
        self, inputs: Inputs, sampler: Sampler, embed: Embed, rank: Rank, seed: int, workers: int
    ) -> None:
        self.inputs, self.sampler, self.embed, self.rank, self.seed = inputs, sampler, embed, rank, seed
        self.workers = workers
        self.steps = range(0)
        self.chosen: dict[int, np.ndarray] = {}  # chosen, and not yet trained on
        self._pieces: Iterator[Any] | None = None

    def __len__(self) -> int:  # without a length, Lightning would fetch a batch ahead of the lag
        return len(self.steps)

    def __iter__(self) -> Iterator[Loaded]:
        for step in self.steps:
            for ahead in range(step, min(step + self.sampler.lag, self.steps.stop)):
                if ahead not in self.chosen:
                    self.chosen[ahead] = self.sampler.choose(ahead, self.embed)
            count = max(1, min(self.workers, self.chosen[step].shape[1] // self.rank.count))
            if self._pieces is None:
                self._pieces = self._load(count)
            parts = []
            for piece in islice((piece for piece in self._pieces if piece is not None), count):
                if isinstance(piece, Exception):
                    raise piece
                parts.append(piece.to(self.rank.device, non_blocking=True))
            rows = self.chosen.pop(step)
            yield Loaded(rows, torch.cat(parts).chunk(len(rows)))

    def close(self) -> None:
        """End the workers. They ignore SIGTERM, so Python would wait for them for ever at exit."""
        if self._pieces is not None and self.workers:
            self._pieces._shutdown_workers()  # type: ignore[attr-defined]
        self._pieces = None

    def _load(self, count: int) -> Iterator[Any]:
        """Each batch in `count` pieces, one a worker, so that a short lag still keeps all workers busy."""
        pieces, requests = _Pieces(self.inputs), self._requests(count)
        if not self.workers:
            return map(pieces.__getitem__, requests)
        loader = DataLoader(
            pieces,
            batch_size=None,
            sampler=requests,
            num_workers=count,
            prefetch_factor=max(1, self.sampler.lag - 1),
            pin_memory=self.rank.device.type == "cuda",
            worker_init_fn=_leave_signals_to_parent,
            # Under Python 3.14 and some launchers, each worker would otherwise import torch anew.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
        gc.freeze()  # a forked worker would abort on collecting an earlier run's CUDA tensors
        try:
            return iter(loader)
        finally:
            gc.unfreeze()

    def _requests(self, count: int) -> Iterator[Request | None]:
        for step in self.steps:
            if self.sampler.lag == 1:  # a DataLoader always asks ahead, but this batch is not chosen yet
                yield from [None] * count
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
    for number in STOPS:
        signal.signal(number, signal.SIG_IGN)
