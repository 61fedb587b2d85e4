"""Keeps a batch's memory for the next batch, where the C library is glibc."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's names for its settings


def keep_small_blocks() -> None:
    """Allocate and free 31 MB, after which glibc keeps twice that for reuse: enough for inference."""
    np.empty(31 * 2**20, np.uint8)


@contextmanager
def memory_reused() -> Iterator[None]:
    """Inside `with`, glibc holds on to what is freed.

    It usually hands large blocks back to the system, and on a CPU a sixth of a step then goes to getting the
    activations' pages again.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # the values at which glibc's dynamic thresholds would have ended
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
