"""One method's Optuna study. Any number of workers can share it, and take over each other's trials."""

import statistics
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from filelock import BaseFileLock, FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from metriclab.console import say
from metriclab.errors import InputError, RunError
from metriclab.experiments.code_digests import with_code
from metriclab.experiments.config import Draft
from metriclab.experiments.experiment import build_experiment
from metriclab.experiments.opening import as_started
from metriclab.experiments.run import run_experiment
from metriclab.experiments.settings import Settings
from metriclab.experiments.sweeps.folder import SweepFolder, explain
from metriclab.experiments.sweeps.launching import logging_to
from metriclab.experiments.tuning.pruning import Pruner, median_rule
from metriclab.experiments.tuning.spaces import Range, Space
from metriclab.range_checks import require_within
from metriclab.reports.naming import as_typed
from metriclab.runs.config import Config, diff, flatten, hyperparameters
from metriclab.runs.folder import RunFolder
from metriclab.runs.migrations import migrated_terms
from metriclab.spreadsheets import write_csv

RANDOM_TRIALS = 5  # before the sampler starts to follow the scores
_STATES = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass(frozen=True)
class TuneSettings:
    """The settings under `tune`."""

    trials: int = 20
    folds: int = 1
    seeds: int = 3
    lr_factor: float = 10.0
    prune: bool = True
    workers: int = 1

    def __post_init__(self) -> None:
        for name in ("trials", "folds", "seeds", "lr_factor", "workers"):
            require_within(f"tune.{name}", getattr(self, name), 1, 10_000)


@dataclass(frozen=True)
class Search:
    """The hyperparameter search of one method, kept in the method's folder."""

    sweep: SweepFolder
    name: str  # of the method's folder
    draft: Draft
    settings: TuneSettings
    space: Space
    searches_lr: bool  # around the usual one, which only the built model can tell

    @property
    def path(self) -> Path:
        return self.sweep.path / self.name

    @property
    def journal(self) -> Path:
        return self.path / "optuna.log"

    def work(self) -> None:
        """Run trials until the budget has been handed out."""
        space, start, fingerprint = self._prepare()
        (self.path / ".trials").mkdir(parents=True, exist_ok=True)
        storage = self._storage()
        while True:
            with FileLock(self.path / ".trials" / "turn.lock"):
                study = optuna.create_study(
                    storage=storage, study_name="metriclab", direction="maximize", load_if_exists=True
                )
                self._require_same(study, self._terms() | {"the data": fingerprint})
                if not study.trials:
                    study.enqueue_trial(start)
                if not (claimed := self._claim(study, storage)):
                    return
                trial, lock = claimed
                values = {name: dimension.suggest(trial, name) for name, dimension in space.items()}
            try:
                self._run(trial, values)
            finally:
                lock.release()

    def check_folder(self) -> None:
        """Refuse to add to a study of something else."""
        if study := self._existing():
            self._require_same(study, self._terms())

    def is_done(self) -> bool:
        """Whether the budget is spent, so that no worker need start."""
        study = self._existing()
        trials = study.trials if study else []
        return len(trials) >= self.settings.trials and all(trial.state.is_finished() for trial in trials)

    def conclude(self) -> FrozenTrial:
        """List the trials in `trials.csv`, and return the best. Of equals, that is the earliest."""
        study = self._existing()
        trials = study.trials if study else []
        names = list(dict.fromkeys(name for trial in trials for name in trial.params))
        rows = [_row(trial, names) for trial in trials]
        write_csv(self.path / "trials.csv", ["trial", "status", "val/map@r", *names, "reason"], rows)
        if not (complete := [trial for trial in trials if trial.state == TrialState.COMPLETE]):
            raise RunError(f"No trial finished. The first: {trials[0].user_attrs.get('reason')}")
        return max(complete, key=lambda trial: trial.values[0])

    def _prepare(self) -> tuple[Space, dict[str, Any], str]:
        """The whole space, the first trial's values, and the data's fingerprint. Bad data costs no trial."""
        experiment = build_experiment(Settings.of(as_started(self._config(0, {}, self.settings.folds - 1))))
        if experiment.data.splits.val is None or experiment.settings.trainer.limit_val_batches == 0:
            raise InputError("Tuning chooses on validation, so data.val_fraction must be above 0.")
        usual, space, factor = flatten(experiment.resolved.config), self.space, self.settings.lr_factor
        if self.searches_lr and factor > 1 and (lr := usual["optimizer.lr"]):
            space = space | {"optimizer.lr": Range(lr / factor, lr * factor, log=True)}
        if not space:
            raise InputError("There is nothing to search. Give a range: 'optimizer.lr=interval(1e-4,1e-3)'.")
        # The learning rate is drawn first, so that all methods try the same ones in their random trials.
        space = dict(sorted(space.items(), key=lambda item: item[0] != "optimizer.lr"))
        start = {name: usual[name] for name, dimension in space.items() if usual[name] in dimension}
        return space, start, experiment.data.splits.fingerprint()

    def _claim(
        self, study: optuna.Study, storage: JournalStorage
    ) -> tuple[optuna.Trial, BaseFileLock] | None:
        """A trial whose worker has died, or else a new one. Its lock tells others that it is in hand."""
        begun = [trial for trial in study.trials if trial.state != TrialState.WAITING]
        unfinished = [trial.number for trial in begun if trial.state == TrialState.RUNNING]
        new = [len(begun)] if len(begun) < self.settings.trials else []
        for number in unfinished + new:
            lock = FileLock(self.path / ".trials" / f"{number}.lock")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            # A seed for each trial: a resumed search then draws what an unbroken one would, and no repeats.
            seed = (self.draft.resolve()["seed"] * 10_007 + number) % 2**32
            study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
            study.pruner = median_rule()
            if number not in unfinished:
                return study.ask(), lock
            if study.trials[number].state == TrialState.RUNNING:  # its worker may have just finished it
                study_id = storage.get_study_id_from_name(study.study_name)
                trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
                return optuna.Trial(study, trial_id), lock
            lock.release()
        return None

    def _run(self, trial: optuna.Trial, values: dict[str, Any]) -> None:
        folder, score = self.path / ".trials" / str(trial.number), None
        try:
            with logging_to(folder.with_suffix(".log")):
                score = self._score(trial, values)
            state, verdict = TrialState.COMPLETE, f"validation MAP@R {100 * score:.2f}"
        except optuna.TrialPruned:
            state, verdict = TrialState.PRUNED, "pruned"
        except OSError:
            raise  # a full disk would fail every trial in turn
        except Exception as error:
            trial.set_user_attr("reason", reason := explain(error))
            state, verdict = TrialState.FAIL, f"failed ({reason.splitlines()[0]})"
        trial.study.tell(trial, score, state)
        for pattern in ("*/*.ckpt", "*/*.safetensors", "*/*.npz", "*/*.onnx"):
            for path in folder.glob(pattern):
                path.unlink()
        say(f"{self.name}  trial {trial.number}  {as_words(values)}  {verdict}")

    def _score(self, trial: optuna.Trial, values: dict[str, Any]) -> float:
        scores: list[float] = []
        for fold in range(self.settings.folds):
            config = self._config(trial.number, values, fold)
            pruner = Pruner(trial, RunFolder(Path(config["run_dir"])), scores, self.settings.folds)
            folder = run_experiment(config, [pruner] if self.settings.prune else [])
            scores.append(folder.metrics()["val"]["map@r"])
        return statistics.fmean(scores)

    def _config(self, number: int, values: dict[str, Any], fold: int) -> Config:
        fold += self.draft.resolve()["data"]["fold"]
        fixed = {"score_test": False, "data.fold": fold}
        return self.sweep.config_for(self.draft, f"{self.name}/.trials/{number}/fold={fold}", values | fixed)

    def _terms(self) -> dict[str, str]:
        """All that must stay the same for the trials to be comparable."""
        config = with_code(self.draft.resolve())
        del config["score_test"]
        config["tune"] = {name: config["tune"][name] for name in ("folds", "lr_factor")}
        searched = {name: "searched" for name in ["optimizer.lr"] if self.searches_lr} | self.space
        return {name: str(value) for name, value in (hyperparameters(config) | searched).items()}

    def _require_same(self, study: optuna.Study, terms: dict[str, str]) -> None:
        if "terms" not in study.user_attrs and "the data" in terms:
            study.set_user_attr("terms", terms)
        before = migrated_terms(study.user_attrs.get("terms", terms), terms)
        if changes := diff(before, {"the data": before.get("the data")} | terms):
            raise InputError(
                f"{self.path} holds a search that differs from this one in {'; '.join(changes)}. "
                "Choose another run_dir."
            )

    def _storage(self) -> JournalStorage:
        # A journal works on network file systems, unlike SQLite, and this lock dies with its holder.
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        lock: Any = FileLock(self.path / ".journal.lock")
        return JournalStorage(JournalFileBackend(str(self.journal), lock))

    def _existing(self) -> optuna.Study | None:
        with suppress(KeyError):  # killed before the study was written
            if self.journal.is_file():
                return optuna.load_study(storage=self._storage(), study_name="metriclab")
        return None


def as_words(values: dict[str, Any]) -> str:
    """Values as overrides, rounded for reading."""
    return " ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={as_typed(value)}"
        for name, value in values.items()
    )


def _row(trial: FrozenTrial, names: list[str]) -> list[object]:
    score = trial.value if trial.state == TrialState.COMPLETE else None
    status = _STATES.get(trial.state, "unfinished")
    return [trial.number, status, score, *map(trial.params.get, names), trial.user_attrs.get("reason")]
