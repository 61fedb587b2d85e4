"""Cuts work into blocks of bounded size, and runs them on the cores that BLAS may use."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")


def blocks(length: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def thread_count() -> int:
    """Follows OMP_NUM_THREADS and threadpoolctl, up to a limit that bounds the threads' scratch memory."""
    return min(max((library["num_threads"] for library in _blas().info()), default=1), 16)


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Call `work` on each item. BLAS gets one thread per call, so the steps between products overlap too."""
    items, threads = list(items), thread_count()
    if min(len(items), threads) < 2:
        return [work(item) for item in items]
    with _blas().limit(limits=1), ThreadPoolExecutor(threads) as executor:
        return list(executor.map(work, items))
