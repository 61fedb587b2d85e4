"""Searches each method's settings on validation, then trains the best over several seeds and scores test."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from metriclab.console import say
from metriclab.errors import InputError, unknown
from metriclab.experiments.components import take
from metriclab.experiments.config import Draft
from metriclab.experiments.planner.reuse import backbone_for
from metriclab.experiments.run import run_experiment
from metriclab.experiments.settings import Settings
from metriclab.experiments.sweeps.folder import SweepFolder
from metriclab.experiments.sweeps.grid import Outcome, announce, folder_of
from metriclab.experiments.sweeps.launching import Launcher, logging_to, require_launcher
from metriclab.experiments.sweeps.planning import Job, plan
from metriclab.experiments.tuning.experiment_file import write_experiment
from metriclab.experiments.tuning.spaces import Choice, space_of, split_ranges
from metriclab.experiments.tuning.trials import Search, TuneSettings, as_words
from metriclab.runs.config import Config, flatten, key_of
from metriclab.runs.folder import RunFolder


@dataclass(frozen=True)
class Winner:
    """A method's best trial."""

    name: str  # of the method's folder
    values: dict[str, Any]
    experiment: Path


def run_tuning(
    overrides: Sequence[str], config_dir: Path | None = None, multirun: bool = False
) -> tuple[Outcome, list[Winner]]:
    """What `metriclab tune` does."""
    require_launcher(overrides)
    overrides, ranges = split_ranges(overrides, multirun)
    jobs = plan_methods(overrides, ranges, config_dir)
    folder = folder_of(jobs)

    def search_of(job: Job) -> Search:
        assert job.draft
        config = job.draft.resolve()
        space = space_of(config, job.typed, ranges)
        searches_lr = "optimizer.lr" not in (*space, *map(key_of, job.typed))
        draft = job.draft.with_values(backbone_for(folder.config_for(job.draft, job.name)))
        return Search(folder, job.name, draft, _settings(config), space, searches_lr)

    def reopen(job: Job) -> None:
        if (folder.path / job.name).is_dir():
            search_of(job).check_folder()
        job.status = "pending"  # the study and the runs know what is left to do

    with folder.enrol(jobs, reopen):
        searches = [search_of(job) for job in jobs if job.draft]
        budget = searches[0].settings
        launcher = Launcher.of(jobs, "tune", budget.workers)
        announce(folder, jobs, "method")
        say(f"Budget for each: tune.trials={budget.trials} on validation, then tune.seeds={budget.seeds}.")
        unfinished = [search for search in searches if not search.is_done()]
        tasks = [partial(folder.attempt, search.name, search.work) for search in unfinished]
        refused = launcher.run([task for task in tasks for _ in range(budget.workers)], folder.path)

        winners: list[Winner] = []
        runs: list[tuple[str, Config]] = []
        for search in _going(folder, searches):
            folder.attempt(search.name, partial(_conclude, search, winners, runs))
        finals = [partial(folder.attempt, name, partial(_retrain, run)) for name, run in runs]
        launcher.run(finals, folder.path)
        for search in _going(folder, searches):
            folder.mark(search.name, "finished")
        return Outcome.of(folder, jobs, refused), winners


def plan_methods(overrides: Sequence[str], ranges: dict[str, Any], config_dir: Path | None) -> list[Job]:
    def check(job: Job, draft: Draft) -> None:
        config = draft.resolve()
        Settings.of(config)
        _settings(config)
        if config.get("time_limit") is not None:
            raise InputError("time_limit is for `metriclab train`. A search's budget is tune.trials.")
        for key in map(key_of, job.overrides):
            if key == "seed" or key.startswith("tune."):
                raise InputError(
                    f"{key} cannot vary: every method gets the same budget, and tune.seeds sets the seeds."
                )
        for name, dimension in space_of(config, job.typed, ranges).items():
            draft.with_values({name: None})  # refuses an unknown name
            if isinstance(dimension, Choice) and isinstance(flatten(config)[name], list):
                raise InputError(f"{name} is a list, which cannot be searched. List its values with -m.")

    return plan(overrides, config_dir, "tune", check)


def _settings(config: Config) -> TuneSettings:
    settings, rest = take(TuneSettings, config["tune"], "tune")
    for key in rest:
        raise unknown("setting", f"tune.{key}", [f"tune.{name}" for name in vars(settings)])
    return settings


def _going(folder: SweepFolder, searches: Sequence[Search]) -> list[Search]:
    recorded = folder.jobs()
    return [search for search in searches if recorded[search.name].status == "pending"]


def _conclude(search: Search, winners: list[Winner], runs: list[tuple[str, Config]]) -> None:
    """Write the best settings down, and add the runs that they still need."""
    best = search.conclude()
    draft = search.draft.with_values(best.params)
    file = search.sweep.path / "configs" / "experiment" / f"{_experiment_name(search.name)}.yaml"
    write_experiment(draft, file, f"Tuned: trial {best.number}, validation MAP@R {100 * best.values[0]:.2f}.")
    winners.append(Winner(search.name, best.params, file))
    say(f"{search.name}  best: trial {best.number}  {as_words(best.params)}")

    _set_aside_outdated(search.path, best.params)
    first = draft.resolve()["seed"]
    for seed in range(first, first + search.settings.seeds):
        if not RunFolder(search.path / f"seed={seed}").finished:
            config = search.sweep.config_for(draft, f"{search.name}/seed={seed}", {"seed": seed})
            runs.append((search.name, config))


def _experiment_name(folder: str) -> str:
    """`tuned_lmnn_semi_hard` for `loss=lmnn,miner=semi_hard`: a name that needs no quotes in an override."""
    return "tuned_" + re.sub(r"[^\w-]", "_", re.sub(r"(?<![^,])(data|backbone|loss|miner)=", "", folder))


def _set_aside_outdated(method: Path, values: dict[str, Any]) -> None:
    """More trials may find a new best. The old one's runs are kept, but out of the tables' sight."""
    for path in method.glob("seed=*/config.yaml"):
        settings = flatten(RunFolder(path.parent).config())
        if any(value not in (settings.get(name), "auto") for name, value in values.items()):
            (aside := method / ".superseded").mkdir(exist_ok=True)
            path.parent.rename(Path(tempfile.mkdtemp(prefix="", dir=aside), path.parent.name))


def _retrain(config: Config) -> None:
    path = Path(config["run_dir"])
    with logging_to(path.parent / ".trials" / f"{path.name}.log"):
        run_experiment(config)
    say(f"{path.parent.name}  {path.name} trained")
