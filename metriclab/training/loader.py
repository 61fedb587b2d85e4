"""The stream of training batches. The main process chooses rows; workers only load and augment."""

import gc
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from metriclab.errors import InputError
from metriclab.models.batches import Inputs
from metriclab.range_checks import require_count
from metriclab.training.distributed import Rank
from metriclab.training.signals import STOPS

# From a batch's number to its rows. docs/extending.md lists what else a sampler may have.
Sampler = Callable[[int], Any]
Request = tuple[np.ndarray, list[tuple[int, ...]]]  # rows, and the seed of each one's augmentation
LAG = 4  # batches are chosen this many steps ahead, unless the sampler has a `lag` of its own


@dataclass(frozen=True)
class _Pieces(Dataset):
    inputs: Inputs

    def __getitem__(self, request: Request | None) -> Any:
        try:
            return self.inputs.load(*request) if request else None
        except (InputError, OSError) as error:
            return error  # raised in a worker, it would come back with a traceback in its message


class BatchStream:
    """Each epoch gives this rank's shard of the next `length` batches, whatever the number of workers.

    It is not a `DataLoader`, so Lightning leaves it alone on many devices, where its sampler would break the
    batches' balance.
    """

    def __init__(
        self, inputs: Inputs, labels: np.ndarray, sampler: Sampler, length: int, seed: int, workers: int
    ) -> None:
        self.inputs, self.labels, self.sampler = inputs, labels, sampler
        self.length, self.seed, self.workers = length, seed, workers
        self.lag = require_count("The sampler's lag", getattr(sampler, "lag", LAG))
        self.rank, self.model = Rank(torch.device("cpu")), nn.Module()  # until a Trainer is known
        self.position = 0  # batches given, over all epochs and restarts
        self.chosen: dict[int, np.ndarray] = {}  # batches chosen ahead, by number: lines × batch size
        self.rows: Tensor | None = None  # this rank's rows in the latest batch
        self._pieces: Iterator[Any] | None = None
        self._connected = not hasattr(sampler, "connect")

    def __len__(self) -> int:  # without a length, Lightning would fetch a batch ahead of the lag
        return self.length

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        for _ in range(self.length):
            for ahead in range(self.position, self.position + self.lag):
                if ahead not in self.chosen:
                    self.chosen[ahead] = self._choose(ahead)
            lines = self.chosen[self.position]
            inputs, *others = (self._next_line(lines.shape[1]) for _ in lines)
            for rows, other in zip(lines[1:], others, strict=True):  # these are only shown to the sampler
                self.observe(torch.from_numpy(rows), self.rank.infer(self.model, other))
            local = self.chosen.pop(self.position)[0, self.rank.shard(lines.shape[1])]
            self.rows, self.position = torch.from_numpy(local), self.position + 1
            self._seed(self.rank.index + 1)  # dropout differs by rank
            yield inputs, torch.from_numpy(self.labels[local])

    def join(self, rank: Rank, model: nn.Module) -> None:
        """Attach the stream to the rank and the model that it serves."""
        if rank != self.rank:
            self.close()
        self.rank, self.model = rank, model

    def connect(self, loss: Any) -> Any:
        """The loss to train with, once a sampler with `connect` has seen the model and `loss`."""
        self._connected = True
        embed = partial(self.rank.embed, self.model, self.inputs)
        return self.sampler.connect(embed, loss) or loss  # type: ignore[attr-defined]

    def observe(self, rows: Tensor | None, embeddings: Tensor) -> None:
        """Show the sampler a batch of all ranks. What is drawn next, as by a miner, is the same on each."""
        if rows is not None and hasattr(self.sampler, "observe"):
            self.sampler.observe(rows.cpu().numpy(), embeddings.detach())
        self._seed(0)

    def close(self) -> None:
        """End the workers. They ignore SIGTERM, so Python would wait for them for ever at exit."""
        if self._pieces is not None and self.workers:
            self._pieces._shutdown_workers()  # type: ignore[attr-defined]
        self._pieces = None

    def state_dict(self) -> dict[str, Any]:
        chosen = {number: torch.from_numpy(rows) for number, rows in self.chosen.items()}
        sampler: Any = getattr(self.sampler, "state_dict", dict)()
        return {"position": self.position, "chosen": chosen, "sampler": sampler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.position = state["position"]
        self.chosen = {number: rows.numpy() for number, rows in state["chosen"].items()}
        if state["sampler"]:
            self.sampler.load_state_dict(state["sampler"])  # type: ignore[attr-defined]

    def _choose(self, number: int) -> np.ndarray:
        if not self._connected:
            raise InputError("This sampler needs the model. Give fit the data module, not its loader.")
        lines = np.atleast_2d(np.asarray(self.sampler(number)))
        last = len(self.labels) - 1
        if lines.dtype.kind not in "iu" or lines.ndim > 2 or not 0 <= lines.min() <= lines.max() <= last:
            raise InputError(f"The sampler must give row numbers from 0 to {last}, not {lines!s:.60}.")
        if lines.shape[1] % self.rank.count:
            raise InputError(f"{self.rank.count} devices cannot share a batch of {lines.shape[1]} evenly.")
        return lines.astype(np.int64)  # a copy, since a sampler may reuse its array

    def _seed(self, stream: int) -> None:
        """Make what is drawn next a function of the seed and the batch, so no generator need be saved."""
        entropy = [self.seed, max(self.position - 1, 0), stream, 2]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.rank.device.type != "cpu":
            torch.get_device_module(self.rank.device).manual_seed(seed)

    def _next_line(self, batch_size: int) -> Any:
        """Each batch comes in one piece for each worker, so that a short lag still keeps them all busy."""
        pieces = max(1, self.workers)
        if self._pieces is None:
            self._pieces = self._load(pieces)
        expected = min(pieces, batch_size // self.rank.count)
        parts = list(islice((piece for piece in self._pieces if piece is not None), expected))
        for error in (part for part in parts if isinstance(part, Exception)):
            raise error
        return _concatenated(parts, self.rank.device)

    def _load(self, pieces: int) -> Iterator[Any]:
        loadable, requests = _Pieces(self.inputs), self._requests(self.position, pieces)
        if not self.workers:
            return map(loadable.__getitem__, requests)
        options = worker_options(pieces, self.rank.device, prefetch_factor=max(1, self.lag - 1))
        return iter(ForkSafeLoader(loadable, None, sampler=requests, **options))

    def _requests(self, start: int, pieces: int) -> Iterator[Request | None]:
        for number in count(start):
            while number not in self.chosen:  # a DataLoader always asks ahead
                yield None
            lines = self.chosen[number]
            for slots in np.arange(lines.size).reshape(lines.shape)[:, self.rank.shard(lines.shape[1])]:
                for piece in np.array_split(slots, min(pieces, len(slots))) if pieces > 1 else [slots]:
                    yield lines.ravel()[piece], [(self.seed, number, slot, 1) for slot in piece.tolist()]


class ForkSafeLoader(DataLoader):
    """Hides this process's garbage from the workers, which would abort on collecting a CUDA tensor."""

    def __iter__(self) -> Any:
        gc.freeze()
        try:
            return super().__iter__()
        finally:
            gc.unfreeze()


def worker_options(workers: int, device: torch.device, **others: Any) -> dict[str, Any]:
    """A `DataLoader`'s arguments for this number of workers."""
    return others | {
        "generator": torch.Generator(),  # so that starting an epoch draws nothing from the global one
        "num_workers": workers,
        "pin_memory": bool(workers) and device.type == "cuda",
        # Outside a Trainer nothing ends the workers but the SIGTERM that Python sends them at exit.
        "worker_init_fn": _leave_signals_to_parent if callable(signal.getsignal(signal.SIGTERM)) else None,
        # Under Python 3.14 and some launchers, each worker would otherwise import torch anew.
        "multiprocessing_context": "fork" if workers and sys.platform == "linux" else None,
    }


def _concatenated(parts: Sequence[Any], device: torch.device) -> Any:
    """One batch from its pieces, which are tensors, or lists or dictionaries of them."""
    if isinstance(first := parts[0], Tensor):
        moved = [part.to(device, non_blocking=device.type == "cuda") for part in parts]
        return torch.cat(moved) if len(moved) > 1 else moved[0]
    if isinstance(first, Mapping):
        return {key: _concatenated([part[key] for part in parts], device) for key in first}
    if isinstance(first[0], str):
        return [text for part in parts for text in part]
    return [_concatenated(column, device) for column in zip(*parts, strict=True)]


def _leave_signals_to_parent(worker: int) -> None:
    # A scheduler signals every process of a job, and the parent needs its workers until it has saved.
    for number in STOPS:
        signal.signal(number, signal.SIG_IGN)
