"""Finds the runs below some folders, and says why others have no place in a table."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from metriclab.errors import InputError
from metriclab.evaluation import RERANK_SETTINGS
from metriclab.reports.paths import is_absolute, relative
from metriclab.runs.config import Config, hyperparameters, key_of
from metriclab.runs.folder import SWEEP_FORMAT, RunFolder, read_json

Scores = dict[str, Any]

_RESULTS = ("step", "val", "test", "baseline")
_NOT_SETTINGS = ("seed", "score_test", "evaluator", "code")


@dataclass(frozen=True)
class Run:
    """A run's records. Until it has finished, its step and scores are None."""

    path: Path
    config: Config
    record: dict[str, Any]
    metrics: dict[str, Any]
    seed: int
    settings: dict[str, Any]  # what decides its result, apart from the seed

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path)
        record, metrics = folder.record(), folder.metrics() if folder.finished else dict.fromkeys(_RESULTS)
        config = folder.config()
        for name, content, keys in [
            ("config.yaml", config, {"seed", "choices", "evaluator"}),
            ("run.json", record, {"fingerprint", "splits"}),
            ("metrics.json", metrics, set(_RESULTS)),
        ]:
            if missing := sorted(keys - set(content)):
                raise InputError(f"{path / name} is damaged: it has no '{missing[0]}'.")
        # Of the evaluator's settings, only these change a score; the others choose which are given.
        scoring = [
            f"evaluator.{key}"
            for key in ("metric", *RERANK_SETTINGS)
            if config["evaluator"].get(key) is not None
        ]
        settings = {
            name: value
            for name, value in hyperparameters(config).items()
            if name in scoring or name.partition(".")[0] not in _NOT_SETTINGS
        }
        if code := config.get("code"):  # a digest of the user's own classes, shortened to fit a row's name
            settings["code"] = hashlib.sha256(repr(code).encode()).hexdigest()[:8]
        return cls(path, config, record, metrics, config["seed"], settings)

    @property
    def part(self) -> str | None:
        """The part whose scores stand for the run."""
        return next((part for part in ("test", "val") if self.metrics[part]), None)

    @property
    def scored_on(self) -> tuple[str, str | None]:
        """Only runs for which this is the same can be ranked together."""
        return self.record["fingerprint"], self.part

    @property
    def scores(self) -> Scores:
        return self.metrics[self.part] if self.part else {}


def score_keys(scores: Scores) -> list[str]:
    """The keys that are scores, and not counts or intervals."""
    return [key for key, value in scores.items() if isinstance(value, float)]


def with_short_paths(runs: Sequence[Run]) -> list[Run]:
    """The runs with the absolute paths among their settings cut to what tells them apart."""
    paths: dict[str, list[str]] = defaultdict(list)
    for key, value in (item for run in runs for item in run.settings.items()):
        paths[key] += filter(is_absolute, value if isinstance(value, list) else [value])
    names = {key: relative(each) for key, each in paths.items()}

    def short(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [short(key, item) for item in value]
        return f".../{names[key][value]}" if is_absolute(value) and value in names[key] else value

    return [replace(run, settings={k: short(k, value) for k, value in run.settings.items()}) for run in runs]


@dataclass(frozen=True)
class LeftOut:
    """A job or run that has no row in a comparison.

    Attributes:
        path: Its folder, or the sweep's file if that is unreadable.
        status: "failed", "skipped", "unfinished", "unreadable", "unscored" or "repeated".
        reason: The cause in words, or "" if none is known.
    """

    path: Path
    status: str
    reason: str = ""


@dataclass
class FoundRuns:
    """The finished runs below some folders, and the jobs that gave none."""

    runs: list[Run] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    swept: list[str] = field(default_factory=list)  # the settings that sweeps were asked to vary


def find_runs(paths: Sequence[Path]) -> FoundRuns:
    found = FoundRuns()
    jobs: dict[Path, LeftOut] = {}  # by resolved path, as are the runs
    started: dict[Path, Path] = {}
    for root in map(Path, paths):
        if not root.is_dir():
            cause = "is not a folder" if root.exists() else "does not exist"
            raise InputError(f"{root} {cause}. Give a run's folder, or a folder with runs in it.")
        folders = list(_run_and_sweep_folders(root))
        if not folders:
            raise InputError(f"There are no runs in {root}. A run's folder is the one that holds run.json.")
        for path in folders:
            if RunFolder(path).started:
                started.setdefault(path.resolve(), path)
                continue
            try:
                listed, swept = _read_sweep(path / "sweep.json")
            except InputError as error:
                listed, swept = [LeftOut(path / "sweep.json", "unreadable", str(error))], []
            jobs |= {job.path.resolve(): job for job in listed}
            found.swept += swept

    for key, path in started.items():
        if not RunFolder(path).finished:
            jobs.setdefault(key, LeftOut(path, "unfinished"))
            continue
        try:
            found.runs.append(Run.read(path))
        except (InputError, OSError) as error:
            found.left_out.append(LeftOut(path, "unreadable", str(error)))
    # A job may be a folder of runs, such as a tuned method's seeds. It is done if it has finished ones.
    done = {folder for key in started if RunFolder(key).finished for folder in (key, *key.parents)}
    found.left_out += [
        job for key, job in jobs.items() if key not in done or (job.status == "failed" and key not in started)
    ]
    return found


def _read_sweep(path: Path) -> tuple[list[LeftOut], list[str]]:
    """How to list each job if it turns out to have no finished run, and the settings that vary."""
    listed, swept = [], []
    try:
        for job in read_json(path, SWEEP_FORMAT)["jobs"]:
            status = job["status"] if job["status"] in ("failed", "skipped") else "unfinished"
            listed.append(LeftOut(path.parent / job["name"], status, " ".join((job["reason"] or "").split())))
            swept += [key_of(override) for override in job["overrides"]]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: its list of jobs is incomplete.") from error
    return listed, swept


def _run_and_sweep_folders(root: Path) -> Iterator[Path]:
    """The runs and sweeps at any depth, through links but never twice, and not in hidden folders."""
    seen = set()
    for name, folders, files in os.walk(root, followlinks=True):
        path = Path(name)
        if path.resolve() in seen:
            folders.clear()
            continue
        seen.add(path.resolve())
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        if "run.json" in files or "sweep.json" in files:
            yield path
