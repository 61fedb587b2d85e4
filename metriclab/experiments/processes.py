"""Starts a run on many devices in processes of its own, one a rank, and ends them together.

Lightning would start the other ranks by running its own command line again. Inside a sweep or a notebook,
each rank would then replay the whole program. These ranks get one job and nothing else.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import joblib
import psutil

from metriclab.errors import InputError, RunError
from metriclab.training.curves import Listener
from metriclab.training.signals import STOPS, HeldSignals

_MARK = "METRICLAB_JOB"  # the folder through which the ranks and their starter talk
_GRACE_SECONDS = 15  # after one rank has failed, for the others to close their dashboards and leave


def is_launched() -> bool:
    """Whether this process is one of a job's ranks."""
    return _MARK in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


@cache
def exit_with(parent: int) -> None:
    """End this process when `parent` ends. It would otherwise train on, and keep its folder locked."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):  # on Windows, os.getppid does not change when the parent dies
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def run_in_processes(
    work: Callable[..., object], count: int, run_dir: Path, listeners: Sequence[Listener]
) -> None:
    """Call `work(listeners)` in each of `count` processes. The listeners themselves stay in this one."""
    with HeldSignals() as signals:
        while True:
            scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # Windows closes files late
            with scratch as name, _ranks(work, count, Path(name)) as ranks:
                stops = _attend(ranks, Path(name), signals, listeners)
                failure = _failure(ranks, Path(name), run_dir)
            signals.deliver(stops)
            if failure is None:
                return
            # A launcher may shrug a signal off, as submitit does with SIGTERM. The run then goes on.
            if not stops:
                raise failure


@contextmanager
def _ranks(work: Callable[..., object], count: int, folder: Path) -> Iterator[list[subprocess.Popen]]:
    from lightning_fabric.plugins.environments.lightning import find_free_network_port

    (folder / "work").write_bytes(pickle.dumps(joblib.wrap_non_picklable_objects(work)))
    (folder / "rows").touch()
    interfaces = {each.address: name for name, found in psutil.net_if_addrs().items() for each in found}
    shared = {"GLOO_SOCKET_IFNAME": interfaces["127.0.0.1"]} | os.environ
    shared |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_network_port()),
        "WORLD_SIZE": str(count),
    }
    shared |= {_MARK: str(folder), "PYTHONPATH": os.pathsep.join(sys.path), "LOCAL_WORLD_SIZE": str(count)}
    ranks: list[subprocess.Popen] = []
    try:
        for index in map(str, range(count)):
            own = {"RANK": index, "LOCAL_RANK": index}
            command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
            ranks.append(subprocess.Popen(command, env=shared | own, stdin=subprocess.DEVNULL))
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def _attend(
    ranks: list[subprocess.Popen],
    folder: Path,
    signals: HeldSignals,
    listeners: Sequence[Listener],
) -> list[int]:
    """Pass signals down and logged rows up until the ranks have ended. Returns those signals."""
    stops: list[int] = []
    deadline, running, unread = float("inf"), True, ""
    with (folder / "rows").open(encoding="utf-8") as rows:
        while running and time.monotonic() < deadline:
            time.sleep(0.05)
            codes = [rank.poll() for rank in ranks]
            running = None in codes
            if any(codes) or (folder / "error").exists():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            for stop in signals.take():
                stops.append(stop)
                # On Windows this would kill them unsaved, and a Ctrl-C has reached them anyway.
                for rank in ranks if sys.platform != "win32" else ():
                    rank.terminate()
            *lines, unread = (unread + rows.read()).split("\n")
            for line in lines:
                for listener in listeners:
                    listener(json.loads(line))
    return stops


def _failure(ranks: list[subprocess.Popen], folder: Path, run_dir: Path) -> Exception | None:
    """The first cause. The errors of ranks that have lost a peer say nothing of it."""
    codes = [rank.returncode for rank in ranks]
    if all(code == 0 for code in codes):
        return None
    killed = [(index, -code) for index, code in enumerate(codes) if code and code < 0]
    error = pickle.loads((folder / "error").read_bytes()) if (folder / "error").exists() else None
    if isinstance(error, InputError | RunError):
        return error
    if killed:
        cause = f"Rank {killed[0][0]} was ended by {signal.Signals(killed[0][1]).name}"
        cause += ", which the system also sends when memory runs out" * (killed[0][1] == signal.SIGKILL)
    elif error:
        return RunError(error)
    else:
        cause = f"The ranks ended with exit codes {codes}"
    return RunError(f"{cause}. Run the same command with run_dir={run_dir} to go on.")


def _run_rank(starter: int) -> int:
    for stop in STOPS:  # until training holds them, end at once and without a traceback
        signal.signal(stop, signal.SIG_DFL)
    exit_with(starter)
    folder = Path(os.environ[_MARK])
    try:
        with (folder / "rows").open("a", encoding="utf-8") as rows:
            work = pickle.loads((folder / "work").read_bytes())
            work([lambda row: print(json.dumps(row), file=rows, flush=True)])
    except Exception as error:
        report: Exception | str = InputError(str(error)) if isinstance(error, OSError) else error
        if not isinstance(report, InputError | RunError):
            report = f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc().rstrip()}"
        pickled = pickle.dumps(report)
        with suppress(FileExistsError), (folder / "error").open("xb") as file:  # the first has the cause
            file.write(pickled)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_run_rank(int(sys.argv[1])))
