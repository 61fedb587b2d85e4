"""The training curves, as a CSV file with one line for each logged step."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer

from metriclab.storage import atomic_write
from metriclab.training.steps import AfterStep, is_logged

Row = dict[str, float]
Listener = Callable[[Row], None]


class Curves(AfterStep):
    """Writes the logged values to a CSV file, and hands each row to `listeners`.

    The rows also go into the checkpoint. So, unlike a CSVLogger's, a resumed file has no gaps or repeats.
    """

    def __init__(self, path: Path, listeners: Sequence[Listener] = ()) -> None:
        self.path, self.listeners = path, listeners
        self.rows: list[Row] = []
        self.columns: list[str] = []

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            self._rewrite()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *args: Any) -> None:
        if trainer.loggers and is_logged(trainer, trainer.global_step):
            module.log("step", float(trainer.global_step))  # the loggers' axis would otherwise be one behind
        super().on_train_batch_end(trainer, module, *args)

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.loggers:
            module.log("step", float(trainer.global_step))

    def after_step(self, trainer: Trainer, module: Any, validated: bool) -> None:
        logged = is_logged(trainer, trainer.global_step)
        if trainer.is_global_zero and (logged or validated):
            values = {
                name: float(value)
                for name, value in (trainer.callback_metrics | module.diagnostics).items()
                if (validated if name.startswith("val") else logged)
            }
            if logged and trainer.global_step % trainer.log_every_n_steps and not trainer.should_stop:  # type: ignore[attr-defined]
                of_training = {name: values[name] for name in values if name.startswith("train")}
                for logger in trainer.loggers:  # Lightning has sent them only this step's validation
                    logger.log_metrics(of_training, trainer.global_step)
            self.add(values | validation_row(trainer.global_step, module.scores if validated else None))

    def add(self, row: Row) -> None:
        again = self.rows and self.rows[-1]["step"] == row["step"]
        if again:
            row = self.rows.pop() | row
        self.rows.append(row)
        if again or row.keys() - self.columns:
            self._rewrite()
        else:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerow(row)
        for listener in self.listeners:
            listener(row)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]

    def _rewrite(self) -> None:
        self.columns = ["step", *sorted({name for row in self.rows for name in row} - {"step"})]
        with atomic_write(self.path) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writeheader()
            writer.writerows(self.rows)


def validation_row(step: int, scores: dict[str, Any] | None) -> Row:
    return {"step": step} | {f"val/{name}": v for name, v in (scores or {}).items() if isinstance(v, float)}
