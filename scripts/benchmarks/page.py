"""A section's table with its hardware and versions, and its place in a Markdown page."""

import os
import platform
import re
import sys
from importlib.metadata import distributions
from pathlib import Path

from threadpoolctl import threadpool_info

from metriclab.storage import atomic_write

from .harness import Bench

HEADER = (
    "| Work | Peer | Our time | Its time | Ratio | Our MB | Its MB | Answers |\n"
    "|---|---|--:|--:|--:|--:|--:|---|"
)
_LIBRARIES = {"faiss-cpu", "metriclab", "numpy", "pytorch-metric-learning", "scikit-learn", "timm", "torch"}


def footer(bench: Bench) -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    hardware = f"{len(os.sched_getaffinity(0))} cores of {names[0]}"
    if kernels := {each["architecture"] for each in threadpool_info() if each["internal_api"] == "openblas"}:
        hardware += f" (OpenBLAS kernels: {', '.join(sorted(kernels))})"
    if bench.device == "cuda":
        hardware = f"{sys.modules['torch'].cuda.get_device_name()}, with {hardware}"
    versions = sorted({f"{each.name} {each.version}" for each in distributions() if each.name in _LIBRARIES})
    return " ".join([*bench.notes, f"{hardware}; Python {platform.python_version()}, {', '.join(versions)}."])


def write(page: Path, slot: str, bench: Bench) -> None:
    """Replace what stands between the slot's two markers. A page without them gets them at its end."""
    start, end = f"<!-- table: {slot} -->", f"<!-- end: {slot} -->"
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    if start not in text:
        text += f"\n## {slot}\n\n{start}\n{end}\n"
    before, rest = text.split(start)
    _, after = rest.split(end)
    lines = [before + start, "", HEADER, *bench.rows, "", footer(bench), "", end + after]
    with atomic_write(page) as path:
        path.write_text("\n".join(lines), encoding="utf-8")
