"""Show what the cache holds, or clear it.

  metriclab cache
  metriclab cache clear

Clearing removes only what metriclab put there, and spares what a live run uses. METRICLAB_CACHE names the
cache's folder, and METRICLAB_CACHE_GB the most that it keeps.
"""

import argparse

from metriclab.cache.layout import KINDS, cache_root, entries, size_limit
from metriclab.cache.leases import shrink
from metriclab.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="default: show")


def run(args: argparse.Namespace) -> int:
    root, limit = cache_root(), size_limit()
    stored = entries(root)
    total = sum(entry.size for entry in stored)
    if args.action == "show":
        print(f"{root} holds {_amount(total)} of at most {_amount(limit)}.")
        for kind, contents in KINDS.items():
            size = sum(entry.size for entry in stored if entry.kind == kind)
            print(f"  {kind:<9}{_amount(size):>10}  {contents}")
        return 0
    try:
        if stored:
            shrink(root, 0)
    except OSError as error:
        raise InputError(f"Cannot clear {root}: {error.strerror or error}.") from error
    left = sum(entry.size for entry in entries(root))
    print(f"Removed {_amount(max(total - left, 0))} from {root}.")
    if left:
        print(f"Kept {_amount(left)} that a live run uses or that is read-only.")
    return 0


def _amount(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:,.1f} {name}"
