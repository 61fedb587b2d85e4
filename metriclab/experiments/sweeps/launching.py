"""Carries out a sweep's tasks: one after another, side by side, or wherever a Hydra launcher sends them."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Self, TypeVar

import joblib
import torch
from hydra import compose, initialize_config_dir
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.types import HydraContext
from joblib.externals.loky.process_executor import TerminatedWorkerError
from omegaconf import DictConfig, OmegaConf, open_dict

from metriclab.choices import BUILT_IN
from metriclab.console import console
from metriclab.errors import InputError, RunError
from metriclab.experiments.config import as_input_errors
from metriclab.experiments.overrides import quoted, without_interpolation
from metriclab.experiments.processes import exit_with
from metriclab.experiments.sweeps.planning import Job, hydra_settings, may_set_hydra
from metriclab.runs.config import key_of

Result = TypeVar("Result")

_NO_LAUNCHER = {"hydra": {"launcher": {"_target_": "BasicLauncher"}, "job": {"env_set": {}}}}
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


class WorkerKilled(RunError):
    """A worker on this machine has died, and joblib has ended the others."""


@dataclass(frozen=True)
class Launcher:
    """Runs a sweep's tasks as its `hydra/launcher` asks."""

    settings: DictConfig  # a composed config, with Hydra's own node
    workers: int = 1  # processes to use where no launcher is chosen

    @classmethod
    def of(cls, jobs: Sequence[Job], name: str, workers: int = 1) -> Self:
        if not may_set_hydra(jobs[0].typed, name):
            return cls(OmegaConf.create(_NO_LAUNCHER), workers)
        drafts = [job.draft for job in jobs if job.draft]
        settings = hydra_settings(jobs[0].typed, drafts[0].config_dir, name)
        settings.trainer.devices = max(draft.resolve()["trainer"]["devices"] for draft in drafts)
        return cls(settings, workers)

    @property
    def kind(self) -> str:
        return self.settings.hydra.launcher._target_.rpartition(".")[2]

    def side_by_side(self, tasks: int) -> int:
        """How many of the tasks would run at once on this machine."""
        if self.kind == "JoblibLauncher":
            if self.settings.hydra.launcher.n_jobs == 0:
                raise InputError("hydra.launcher.n_jobs must be 1 or more, or -1 for one job on each core.")
            return min(tasks, joblib.effective_n_jobs(self.settings.hydra.launcher.n_jobs))
        return min(tasks, {"BasicLauncher": self.workers, "LocalLauncher": tasks}.get(self.kind, 1))

    def run(self, tasks: Sequence[Callable[[], Result]], folder: Path) -> list[Result]:
        count = self.side_by_side(len(tasks))
        threads = max(1, torch.get_num_threads() // max(count, 1))
        limits = dict.fromkeys(_THREAD_LIMITS if count > 1 else (), threads)
        variables = limits | dict(self.settings.hydra.job.env_set)
        with env_override({name: str(value) for name, value in variables.items()}):
            if not tasks or (self.kind == "BasicLauncher" and count == 1):
                return [task() for task in tasks]
            return self._launch(tasks, folder, count)

    def _launch(self, tasks: Sequence[Callable[[], Result]], folder: Path, count: int) -> list[Result]:
        if self.kind in ("BasicLauncher", "JoblibLauncher"):
            tasks = [partial(_as_child_of, os.getpid(), Path.cwd(), task) for task in tasks]
        with _unwinding_on_sigterm():
            try:
                if self.kind == "BasicLauncher":
                    return joblib.Parallel(count, batch_size=1)(joblib.delayed(task)() for task in tasks)
                return self._through_hydra(tasks, folder)
            except (InputError, OSError):
                raise
            except Exception as error:  # each launcher has errors of its own
                raise (WorkerKilled if isinstance(error, TerminatedWorkerError) else RunError)(
                    f"The launcher lost a job: {' '.join(str(error).split())} "
                    f"Run the same command with run_dir={folder} to go on."
                ) from error

    def _through_hydra(self, tasks: Sequence[Callable[[], Result]], folder: Path) -> list[Result]:
        """A multirun over `sweep.yaml`, whose only setting is the number of the task."""
        with initialize_config_dir(str(BUILT_IN), version_base="1.3"), as_input_errors():
            place, config = folder.resolve(), deepcopy(self.settings)
            own = compose("sweep", [f"hydra.sweep.dir={quoted(str(place))}"], return_hydra_config=True).hydra
            own.launcher, own.job.name = config.hydra.launcher, without_interpolation(place.name)
            with open_dict(config):
                config.hydra = own
            context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks())
            launcher = Plugins.instance().instantiate_launcher(context, partial(_do_numbered, tasks), config)
        returned = launcher.launch([[f"task={number}"] for number in range(len(tasks))], 0)
        return [job.return_value for job in returned]


def require_launcher(overrides: Sequence[str]) -> None:
    """Name the package to install, where Hydra would only say that it cannot find a config."""
    for override in overrides:
        choice = override.partition("=")[2].replace("slurm", "submitit").partition("_")[0]
        if key_of(override) != "hydra/launcher" or choice not in ("joblib", "submitit"):
            continue
        if not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.hydra_{choice}_launcher")):
            install = f"{sys.executable} -m pip install hydra-{choice}-launcher"
            raise InputError(f"{override} needs a plugin: {install}")


@contextmanager
def logging_to(log: Path | None) -> Iterator[None]:
    """Send a run's notes to a file, where they would mingle with those of other runs."""
    if log is None:
        yield
        return
    log.parent.mkdir(parents=True, exist_ok=True)
    before = console._file  # the public `file` would pin today's sys.stderr
    with log.open("a", encoding="utf-8", errors="backslashreplace") as console.file:
        try:
            yield
        finally:
            console._file = before


def _do_numbered(tasks: Sequence[Callable[[], Result]], config: DictConfig) -> Result:
    return tasks[config.task]()


def _as_child_of(parent: int, folder: Path, task: Callable[[], Result]) -> Result:
    if os.getpid() != parent:  # with n_jobs=1, joblib runs tasks in place
        exit_with(parent)
    os.chdir(folder)  # joblib reuses the workers of an earlier sweep, which may have run elsewhere
    return task()


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """An exception, unlike the signal itself, lets joblib end its workers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
