"""A sweep's folder: one subfolder for each job, and `sweep.json`, which lists them and how each went."""

import json
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from metriclab import __version__
from metriclab.console import say
from metriclab.errors import InputError, RunError
from metriclab.experiments.code_digests import with_code
from metriclab.experiments.config import Draft, PairingError
from metriclab.experiments.planner.settings import planned_in, with_plan
from metriclab.experiments.sweeps.planning import Job
from metriclab.runs.config import Config, differences, flatten, key_of
from metriclab.runs.folder import SWEEP_FORMAT, RunFolder, read_json
from metriclab.storage import atomic_write

_FIELDS = ("name", "overrides", "status", "reason", "digest")


@dataclass(frozen=True)
class SweepFolder:
    """Reads and records a sweep's jobs. Any number of processes may do so at once."""

    path: Path

    @classmethod
    def at(cls, path: Path) -> Self:
        """A job that stops names its own folder as the run_dir to go on with. That stands for its sweep."""
        for sweep in map(cls, path.parents if RunFolder(path).started else ()):
            if path.relative_to(sweep.path).parts[0] in sweep.jobs():
                return sweep
        return cls(path)

    @property
    def file(self) -> Path:
        return self.path / "sweep.json"

    def jobs(self) -> dict[str, Job]:
        """The recorded jobs by name, those of earlier commands included."""
        if not self.file.is_file():
            return {}
        try:
            return {job["name"]: Job(**job) for job in read_json(self.file, SWEEP_FORMAT)["jobs"]}
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.file} is damaged: its list of jobs is incomplete.") from error

    @contextmanager
    def enrol(self, jobs: Sequence[Job], check: Callable[[Job], None]) -> Iterator[None]:
        """Hold the folder and record `jobs`. One that is known already gets its earlier folder back.

        `check` may refuse a job because of what its folder holds, before anything is written.
        """
        if not self.file.is_file() and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise InputError(f"{self.path} is neither a sweep nor an empty folder. Choose another run_dir.")
        with RunFolder(self.path).claim():
            earlier = self.jobs()
            by_digest = {job.digest: job for job in earlier.values() if (self.path / job.name).is_dir()}
            digests = {job.digest for job in jobs}
            unclaimed = [job for digest, job in by_digest.items() if digest not in digests]
            for job in jobs:
                if job.draft and (known := by_digest.get(job.digest) or self._same_as(job, unclaimed)):
                    job.name, job.status = known.name, "finished" if known.status == "finished" else "pending"
                if job.draft:
                    check(job)
            current = {job.name: job for job in sorted(jobs, key=lambda job: job.draft is not None)}
            with self._editing() as listed:
                listed.clear()
                listed |= {name: job for name, job in earlier.items() if (self.path / name).is_dir()}
                listed |= {job.name: current[job.name] for job in jobs}
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                say(f"The sweep has stopped. Run the same command with run_dir={self.path} to go on.")
                raise

    def mark(self, name: str, status: str, reason: str | None = None) -> None:
        with self._editing() as listed:
            listed[name].status, listed[name].reason = status, reason

    def fail(self, name: str, reason: str) -> None:
        self.mark(name, "failed", reason)
        say(f"{name} failed: {reason}")

    def attempt(self, name: str, work: Callable[[], object]) -> bool:
        """Do some of a job's work, and record it if that fails. True if the user's input was the cause."""
        try:
            work()
        except PairingError as error:
            self.mark(name, "skipped", str(error))
        except Exception as error:
            self.fail(name, explain(error))
            return isinstance(error, InputError)
        return False

    def config_for(self, draft: Draft, name: str, values: dict[str, Any] | None = None) -> Config:
        """The config of the run in the subfolder `name`, which dashboards group with its sweep."""
        logger = draft.settings.get("logger") or {}
        labels = {"group": self.path.resolve().name, "name": name.replace(".trials/", "")}
        given = {f"logger.{key}": label for key, label in labels.items() if logger.get(key, "") is None}
        config = draft.with_values({"run_dir": str(self.path / name)} | given | (values or {})).resolve()
        config.pop("tune", None)
        if config["keep_start"] == "auto":  # or every job that went wrong would show the same score
            config["keep_start"] = False
        config["overrides"] = [item for item in config["overrides"] if not key_of(item).startswith("tune.")]
        return config

    def changes(self, job: Job, name: str) -> list[str] | None:
        """How `job` differs from the run in the subfolder `name`, if there is one."""
        if not (job.draft and (run := RunFolder(self.path / name)).configured):
            return None
        config = with_plan(with_code(self.config_for(job.draft, name)), planned_in(run.config()))
        # The stored config has a value for each `auto`; the run itself compares those.
        unresolved = tuple(f"{key}: " for key, value in flatten(config).items() if value == "auto")
        return [line for line in differences(run.config(), config) if not line.startswith(unresolved)]

    def _same_as(self, job: Job, earlier: list[Job]) -> Job | None:
        """A job's digest changes with each setting that a release adds, but its stored config tells."""
        for other in earlier:
            alike = set(other.overrides) <= set(job.typed) and self.changes(job, other.name) == []
            if alike and RunFolder(self.path / other.name).config().get("release") != __version__:
                earlier.remove(other)
                return other
        return None

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Job]]:
        # Jobs record their own results, so a sweep on a cluster does not depend on the process that sent it.
        with FileLock(self.path / ".sweep.lock"):
            yield (listed := self.jobs())
            jobs = [{name: getattr(job, name) for name in _FIELDS} for job in listed.values()]
            with atomic_write(self.file) as scratch:
                scratch.write_text(json.dumps({"format": SWEEP_FORMAT, "jobs": jobs}, indent=2) + "\n")


def explain(error: Exception) -> str:
    """An expected failure in its own words, and any other with its traceback."""
    if isinstance(error, InputError | RunError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}".rstrip()
