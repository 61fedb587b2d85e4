"""A grid of runs in one folder. Running it again skips what has finished and resumes the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from metriclab.console import say, without_repeats
from metriclab.errors import InputError
from metriclab.experiments.code_digests import with_code
from metriclab.experiments.opening import folder_for
from metriclab.experiments.run import run_experiment
from metriclab.experiments.settings import Settings
from metriclab.experiments.sweeps.folder import SweepFolder
from metriclab.experiments.sweeps.launching import Launcher, WorkerKilled, logging_to, require_launcher
from metriclab.experiments.sweeps.planning import Job, plan
from metriclab.runs.config import Config
from metriclab.runs.folder import RunFolder

Tasks = dict[str, Callable[[], bool]]  # by job; each tells whether its input was refused


@dataclass(frozen=True)
class Outcome:
    """How the jobs of one command ended."""

    path: Path
    jobs: list[Job]  # those of this command, as they ended
    bad_input: bool  # whether all that was tried failed for its input, such as a wrong path

    @classmethod
    def of(cls, folder: SweepFolder, jobs: Sequence[Job], refused: Sequence[bool]) -> "Outcome":
        recorded = folder.jobs()
        return cls(folder.path, [recorded[job.name] for job in jobs], bool(refused) and all(refused))

    def count(self, status: str) -> int:
        return sum(job.status == status for job in self.jobs)


def run_sweep(overrides: Sequence[str], config_dir: Path | None = None, name: str = "train") -> Outcome:
    """What `metriclab train -m` does."""
    require_launcher(overrides)
    jobs = plan(overrides, config_dir, name, lambda job, draft: Settings.of(draft.resolve()))
    launcher, folder = Launcher.of(jobs, name), folder_of(jobs)
    with folder.enrol(jobs, partial(_check_folder, folder)), without_repeats():
        waiting = [(job.name, job.draft) for job in jobs if job.draft and job.status == "pending"]
        # A job that takes its process down, as running out of memory can, must not block the rest for ever.
        waiting.sort(key=lambda job: RunFolder(folder.path / job[0]).started)
        announce(folder, jobs, "job")
        logged = launcher.side_by_side(len(waiting)) > 1
        tasks: Tasks = {}
        for number, (job, draft) in enumerate(waiting, 1):
            config = with_code(folder.config_for(draft, job))
            tasks[job] = partial(_run_job, folder, job, config, f"{number}/{len(waiting)}", logged)
        return Outcome.of(folder, jobs, _run_past_kills(launcher, folder, tasks))


def folder_of(jobs: Sequence[Job]) -> SweepFolder:
    first, *others = (job.run_dir for job in jobs if job.draft)
    if any(other != first for other in others):
        raise InputError("A sweep has one run_dir, with a folder for each job. Leave what varies out of it.")
    return SweepFolder.at(folder_for(first))


def announce(folder: SweepFolder, jobs: Sequence[Job], noun: str) -> None:
    counts = {status: sum(job.status == status for job in jobs) for status in ("finished", "skipped")}
    known = "".join(f", {count} {status}" for status, count in counts.items() if count)
    say(f"{len(jobs)} {noun}{'s' if len(jobs) > 1 else ''} in {folder.path}{known}.")


def _check_folder(folder: SweepFolder, job: Job) -> None:
    run = RunFolder(folder.path / job.name)
    if not run.finished:
        job.status = "pending"
    if job.status == "pending" and (changes := folder.changes(job, job.name)):
        raise InputError(
            f"{run.path} holds a run that differs from this job in {'; '.join(changes)}. "
            "Choose another run_dir, or list both values to compare them."
        )


def _run_past_kills(launcher: Launcher, folder: SweepFolder, tasks: Tasks) -> list[bool]:
    try:
        return launcher.run(list(tasks.values()), folder.path)
    except WorkerKilled:
        # Jobs start in order, so the first ones without a result are those that were running.
        recorded, running = folder.jobs(), launcher.side_by_side(len(tasks))
        pending = [name for name in tasks if recorded[name].status == "pending"]
    for name in pending[:running]:
        folder.fail(name, "A worker was killed while this job ran, as happens when memory runs out.")
    return [False, *_run_past_kills(launcher, folder, {name: tasks[name] for name in pending[running:]})]


def _run_job(folder: SweepFolder, name: str, config: Config, position: str, logged: bool) -> bool:
    def work() -> None:
        if with_code(config)["code"] != config["code"]:
            raise InputError("Your code has changed since the sweep began. Undo that, or use a new run_dir.")
        with logging_to(folder.path / ".logs" / f"{name}.log" if logged else None):
            run_experiment(config)
        folder.mark(name, "finished")

    say(f"[{position}] {name}" if logged else f"\n[{position}] {name}")
    return folder.attempt(name, work)
