"""Threads for kernels that release the GIL.

They live for one call of `fit` or `predict`. numba's own pools outlive the call, and can abort a process
that later forks or that loads a second OpenMP runtime.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from joblib import cpu_count, effective_n_jobs

Task = Callable[[int, int, int], object]

_SMALLEST_PIECE = 8192  # in visits to a row; below that, waking a thread costs more than it saves


def thread_count(n_jobs: int | None) -> int:
    """`n_jobs` as in scikit-learn, but None is every core that OMP_NUM_THREADS allows.

    joblib sets that variable in its workers, so a parallel grid search does not oversubscribe.
    """
    if n_jobs is not None:
        return int(n_jobs) if n_jobs > 0 else effective_n_jobs(n_jobs)
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(allowed), cpu_count())) if allowed.isdecimal() else cpu_count()


class Workers(ThreadPoolExecutor):
    """Runs `task(worker, first, stop)` over pieces of a range. The calling thread is worker 0."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count

    def over_range(self, task: Task, length: int, cost: int, longest: int = 4096) -> None:
        """For items that each cost `cost`, at most `longest` at a time."""
        step = min(longest, max(_SMALLEST_PIECE // cost, -(-length // (4 * self.count)), 1))
        self._run(task, [*range(0, length, step), length], self.count)

    def over_nodes(self, task: Task, sizes: np.ndarray, most_workers: int | None = None) -> None:
        """For nodes that hold `sizes` rows."""
        count = min(self.count, most_workers or self.count)
        done = np.cumsum(sizes, dtype=np.int64)
        pieces = min(8 * count, 1 + done[-1] // _SMALLEST_PIECE)
        cuts = np.searchsorted(done, done[-1] * np.arange(1, pieces) // pieces)
        self._run(task, [0, *cuts.tolist(), len(sizes)], count)

    def _run(self, task: Task, bounds: list[int], count: int) -> None:
        pieces = iter(list(pairwise(bounds)))

        def work(worker: int) -> None:
            try:
                for first, stop in pieces:
                    task(worker, first, stop)
            finally:
                list(pieces)  # after an error or Ctrl-C, the others find nothing more to do

        others = [self.submit(work, worker) for worker in range(1, min(count, len(bounds) - 1))]
        work(0)
        for other in others:
            other.result()
