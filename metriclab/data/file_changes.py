"""Detects that a file has changed: quickly by its size and times, and surely by a hash of its bytes."""

import hashlib
import os
import stat
from pathlib import Path


def stat_signature(path: str | Path) -> str:
    """The file's size, mtime and ctime as text, or "" if `path` is not a file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    except (OSError, ValueError):
        return ""
    if not stat.S_ISREG(status.st_mode):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_reliable(signature: str, now: int) -> bool:
    """Whether any write after `now` must change the signature.

    A file that was written within one tick of the disk's clock can be written again with the same times.
    """
    changed = int(signature.rpartition(" ")[2])
    coarse_clock = changed % 10**7 == 0
    return now - changed > (2 * 10**9 if coarse_clock else 2 * 10**7)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
