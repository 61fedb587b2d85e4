"""Stops a trial whose best validation score so far is below the median of the finished trials'."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import optuna

from metriclab.runs.folder import RunFolder

UNPRUNED_TRIALS = 3  # to have a median to fall below
UNPRUNED_FRACTION = 0.3  # of a run's steps, since low learning rates start slowly
_FOLD_STRIDE = 10**9  # Optuna has one axis of steps, so each fold gets a stretch of it


def median_rule() -> optuna.pruners.BasePruner:
    return optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS)


@dataclass(frozen=True)
class Pruner:
    """A listener for the run of one fold."""

    trial: optuna.Trial
    folder: RunFolder
    earlier: Sequence[float]  # the scores of the folds before this one
    folds: int

    def __call__(self, row: dict[str, float]) -> None:
        if "val/map@r" not in row or not row["step"]:  # the start is the same for every trial
            return
        # The curves go back to before a resume. The sum only ever grows, and ends as the trial's score.
        best = max(each.get("val/map@r", 0.0) for each in [*self.folder.curves(), row] if each["step"])
        step, steps = int(row["step"]), self.folder.config()["trainer"]["max_steps"]
        score = (sum(self.earlier) + best) / self.folds
        with warnings.catch_warnings(action="ignore"):  # a resumed run reports some steps again
            self.trial.report(score, len(self.earlier) * _FOLD_STRIDE + step)
        is_over = step == steps and len(self.earlier) == self.folds - 1
        if step >= UNPRUNED_FRACTION * steps and not is_over and self.trial.should_prune():
            raise optuna.TrialPruned
