"""Threads that never change a result: BLAS runs on one, and work is cut into blocks of a fixed size."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from metriclab.estimators.forests.workers import thread_count

Task = TypeVar("Task")
Result = TypeVar("Result")

# Multiply-adds below which handing a task to another thread costs more than it saves.
SMALLEST_TASK = 1 << 23


def blocks(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


@dataclass(frozen=True)
class Workers:
    count: int = 1
    pool: ThreadPoolExecutor | None = None

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
        tasks = list(tasks)
        if self.pool is None or len(tasks) < 2:
            return [function(task) for task in tasks]
        return list(self.pool.map(function, tasks))

    def product(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """`left @ right`, in blocks of rows whose size depends on the shapes alone."""
        out = np.empty((len(left), right.shape[1]), np.result_type(left, right))
        size = max(128, -(-len(left) // 16), SMALLEST_TASK // right.size)
        self.map(lambda rows: np.matmul(left[rows], right, out=out[rows]), blocks(len(left), size))
        return out


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def start_workers(n_jobs: int | None) -> Iterator[Workers]:
    count = thread_count(n_jobs)
    with _blas().limit(limits=1), ThreadPoolExecutor(count) as pool:
        yield Workers(count, pool if count > 1 else None)
