"""Runs the sides of a comparison in turns, and keeps their times, peak memory and answers. Needs Linux."""

import ctypes
import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, median_low
from typing import Any

import numpy as np

Side = Callable[[], Any]  # does the work once, and returns its answer or a `Timed`
Check = Callable[[Any, Any], str] | None  # of two answers: a remark for the table, or `Disagreement`

# A child's peak starts at its parent's, so a small process stands between the benchmark and each command.
_WATCHER = """import resource, subprocess, sys, time
start, code = time.perf_counter(), subprocess.call(sys.argv[1:])
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)"""


class Absent(Exception):
    """A section lacks its data or its peer."""


class Disagreement(Exception):
    """Two sides gave different answers."""


class Shortfall(str):
    """A check's remark that our answer is a lesser one, so that the row gets no ratio."""


@dataclass
class Timed:
    """What a side that reads its own clock returns, and what the harness keeps of each side."""

    answer: Any
    seconds: list[float]
    memory: str = ""

    def __str__(self) -> str:
        middle, count = median_low(self.seconds), len(self.seconds)
        spread = median(abs(seconds - middle) for seconds in self.seconds) / middle
        amount = f"{middle:.2f} s" if middle >= 0.9995 else f"{middle * 1e3:.3g} ms"
        return f"{amount} ±{spread:.0%} ({count})" if count > 1 else amount


@dataclass
class Bench:
    data: Path
    scratch: Path
    quick: bool = False
    pythons: dict[str, str | None] = field(default_factory=dict)  # of peers with their own environments
    device: str = "cpu"
    rows: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def need(self, name: str) -> Path:
        if not (path := self.data / name).exists():
            raise Absent(f"there is no {path}")
        return path

    def use_gpu(self) -> bool:
        """Move the section to a GPU, if there is one."""
        import torch

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        return self.device == "cuda"

    def compare(
        self, work: str, ours: Side, peers: dict[str, Side], check: Check, turns: int = 3, limit: float = 4
    ) -> list[float]:
        """Add a row for each peer, and return how many times as fast as each we are.

        A turn lasts one call or 40 ms. A side that has used `limit` seconds gets no further turn.
        """
        sides = [ours, *peers.values()]
        for side in sides if self.device == "cuda" and turns > 1 else ():
            side()  # a GPU's first call mostly loads its kernels
        results = [self._with_memory(side) for side in sides]
        try:
            remarks = [check(results[0].answer, peer.answer) if check else "" for peer in results[1:]]
        except Disagreement as error:
            raise Disagreement(f"{work}: {error}") from None
        for _ in range(0 if self.quick else turns - 1):
            for side, result in zip(sides, results, strict=True):
                deadline = time.perf_counter() + 0.04
                while sum(result.seconds) < limit and time.perf_counter() < deadline:
                    result.seconds += self._call(side).seconds

        own, *others = results
        ratios = [median_low(other.seconds) / median_low(own.seconds) for other in others]
        rows = [
            (work, name, own, other, _shown(ratio, remark), own.memory, other.memory, remark)
            for name, other, ratio, remark in zip(peers, others, ratios, remarks, strict=True)
        ]
        for cells in rows or [(work, "none", own, "", "", own.memory, "", "")]:
            self.rows.append(f"| {' | '.join(map(str, cells))} |")
            print(self.rows[-1], flush=True)
        return ratios

    def _call(self, side: Side) -> Timed:
        start = time.perf_counter()
        answer = side()
        if self.device == "cuda":
            sys.modules["torch"].cuda.synchronize()
        return answer if isinstance(answer, Timed) else Timed(answer, [time.perf_counter() - start])

    def _with_memory(self, side: Side) -> Timed:
        if self.device == "cuda":
            gc.collect()  # an earlier side's tensors would count, and abort a forked worker
            cuda = sys.modules["torch"].cuda
            cuda.reset_peak_memory_stats()
            peak = cuda.max_memory_allocated
        else:
            ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier rows freed would hide this one's
            Path("/proc/self/clear_refs").write_text("5")
            peak = _resident_peak
        before, result = peak(), self._call(side)
        result.memory = result.memory or f"+{max(peak() - before, 0) / 1e6:,.0f}"
        return result


def _shown(ratio: float, remark: str) -> str:
    return "none" if isinstance(remark, Shortfall) else f"{ratio:.2f}×"


def _resident_peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def command(*words: object, read: Callable[[str], Any] = str, python: str = sys.executable) -> Side:
    """A side that runs `python WORDS` in a new process. Its answer is `read(its last line)`."""

    def side() -> Timed:
        line = [sys.executable, "-S", "-c", _WATCHER, python, *map(str, words)]
        done = subprocess.run(line, capture_output=True, text=True, cwd=Path(__file__).parent)
        if done.returncode:
            raise RuntimeError(f"{' '.join(line[4:])} failed:\n{done.stderr}")
        *printed, usage = done.stdout.splitlines()
        seconds, kilobytes = map(float, usage.split())
        return Timed(read(printed[-1] if printed else ""), [seconds], f"{kilobytes * 1024 / 1e6:,.0f}")

    return side


def script(function: Callable, *args: object, read: Callable = lambda x: x, **options: str) -> Side:
    """A side that calls a function of `peers` in a new process, as a user's script would."""
    call = f"peers.{function.__name__}(*{json.loads(json.dumps(args, default=str))})"
    code = f"import json, peers; print(json.dumps({call}))"
    return command("-c", code, read=lambda text: read(json.loads(text)), **options)


def close(ours: Any, theirs: Any, tolerance: float = 1e-4) -> str:
    """The check for numbers and arrays: the difference's norm is a small fraction of the peer's."""
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    gap = np.linalg.norm(ours - theirs) if ours.shape == theirs.shape else np.inf
    if not gap <= tolerance * np.linalg.norm(theirs):
        raise Disagreement(f"the answers differ by more than {tolerance:g}:\n{ours}\n{theirs}")
    return f"within {100 * tolerance:g}%" if gap else "equal"


def no_worse(ours: float, theirs: float) -> str:
    """The check for different methods, whose answers are their test errors."""
    if not ours <= 1.25 * theirs:
        raise Disagreement(f"our error of {ours:.4g} is far above the peer's {theirs:.4g}")
    return f"error {ours:.2f} against {theirs:.2f}"
