"""Starts a run on many devices in processes of its own.

Lightning starts the other ranks by running its own command line again. That command line must therefore
be one job's and nothing else: inside a sweep or a notebook, each rank would replay the whole program.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from metriclab.errors import InputError, RunError
from metriclab.runs.config import Config
from metriclab.training.signals import HeldSignals

_MARK = "METRICLAB_JOB"


def is_launched() -> bool:
    """Whether this process is one of a job's ranks."""
    return _MARK in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def run_in_processes(config: Config) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        job = subprocess.Popen([sys.executable, "-m", __name__], env=os.environ | {_MARK: folder})
        signals = HeldSignals()
        signals.hold()
        try:
            while job.poll() is None:
                if signals.received:
                    job.send_signal(signal.SIGTERM)
                    job.wait()
                with suppress(subprocess.TimeoutExpired):
                    job.wait(0.2)
        finally:
            signals.release()
        if signals.received and job.returncode:
            signals.deliver(signals.received, before_exit=lambda: None)
        if (report := Path(folder, "error")).exists():
            raise (InputError if job.returncode == 2 else RunError)(report.read_text(encoding="utf-8"))
        if job.returncode:
            raise RunError(
                f"A process of the run died (exit code {job.returncode}). Run the same command with run_dir={config['run_dir']} to go on."
            )


def _exit_with_parent() -> None:
    """End this process when the one that started it is gone, even if it waits in a collective."""
    import threading
    import time

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()


def _run_rank() -> int:
    _exit_with_parent()
    from metriclab.experiments.run import run_experiment

    folder = Path(os.environ[_MARK])
    try:
        run_experiment(json.loads((folder / "config.json").read_text()))
    except (InputError, RunError, OSError) as error:
        (folder / "error").write_text(str(error), encoding="utf-8")
        return 1 if isinstance(error, RunError) else 2
    return 0


if __name__ == "__main__":
    sys.exit(_run_rank())
