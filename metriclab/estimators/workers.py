"""Threads for kernels that release the GIL. Their number never changes a result.

They live for one call of `fit` or `predict`. numba's own pools outlive the call, and can abort a process
that later forks or that loads a second OpenMP runtime.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from joblib import cpu_count, effective_n_jobs
from threadpoolctl import ThreadpoolController

from metriclab.errors import InputError
from metriclab.range_checks import is_whole

Item = TypeVar("Item")
Result = TypeVar("Result")
Task = Callable[[int, int, int], object]  # takes the worker's number, and the first and stop of its chunk

# Below these, waking a thread costs more than it saves.
_MIN_CHUNK = 8192  # visits to a row
_MIN_PRODUCT = 1 << 23  # multiply-adds


def blocks(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


@cache
def blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class Workers(ThreadPoolExecutor):
    """A thread pool that divides rows or nodes into chunks. The calling thread is worker 0."""

    def __init__(self, n_jobs: int | None) -> None:
        self.count = _thread_count(n_jobs)
        super().__init__(self.count)

    def each(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        results: list[Any] = [None] * len(items)

        def task(_: int, index: int, stop: int) -> None:
            results[index] = function(items[index])

        self._run(task, range(len(items) + 1), self.count)
        return results

    def product(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """`left @ right`, in blocks of rows whose size depends on the shapes alone."""
        out = np.empty((len(left), right.shape[1]), np.result_type(left, right))
        size = max(128, -(-len(left) // 16), _MIN_PRODUCT // right.size)
        self.each(lambda rows: np.matmul(left[rows], right, out=out[rows]), blocks(len(left), size))
        return out

    def over_range(self, task: Task, length: int, cost: int, longest: int = 4096) -> None:
        """Run `task` on chunks of `length` items that each cost `cost`, at most `longest` at a time."""
        step = min(longest, max(_MIN_CHUNK // cost, -(-length // (4 * self.count)), 1))
        self._run(task, [*range(0, length, step), length], self.count)

    def over_nodes(self, task: Task, sizes: np.ndarray, max_workers: int | None = None) -> None:
        """Run `task` on chunks of nodes, balanced by the nodes' numbers of rows, `sizes`."""
        count = min(self.count, max_workers or self.count)
        done = np.cumsum(sizes, dtype=np.int64)
        chunks = min(8 * count, 1 + done[-1] // _MIN_CHUNK)
        cuts = np.searchsorted(done, done[-1] * np.arange(1, chunks) // chunks)
        self._run(task, [0, *cuts.tolist(), len(sizes)], count)

    def _run(self, task: Task, bounds: Sequence[int], count: int) -> None:
        chunks = iter(list(pairwise(bounds)))

        def work(worker: int) -> None:
            try:
                for first, stop in chunks:
                    task(worker, first, stop)
            finally:
                list(chunks)  # after an error or Ctrl-C, the others find nothing more to do

        others = [self.submit(work, worker) for worker in range(1, min(count, len(bounds) - 1))]
        work(0)
        for other in others:
            other.result()


def _thread_count(n_jobs: int | None) -> int:
    """`n_jobs` as in scikit-learn, but None is every core that OMP_NUM_THREADS allows.

    joblib sets that variable in its workers, so a parallel grid search does not oversubscribe.
    """
    if n_jobs is None:
        allowed = os.environ.get("OMP_NUM_THREADS", "")
        return max(1, min(int(allowed), cpu_count())) if allowed.isdecimal() else cpu_count()
    if not is_whole(n_jobs) or n_jobs == 0:
        raise InputError(f"n_jobs must be a number of threads, -1 or None, not {n_jobs!r}.")
    return int(n_jobs) if n_jobs > 0 else effective_n_jobs(n_jobs)
