"""Weights & Biases and TensorBoard. A dashboard that fails never ends a run."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal, Protocol

from metriclab.console import say
from metriclab.errors import InputError
from metriclab.reports.pictures import retrieval_picture
from metriclab.runs.config import flatten
from metriclab.runs.folder import RunFolder


class Dashboard(Protocol):
    def open(self, folder: RunFolder, step: int) -> None:
        """Start a run, or go on with it after `step`."""

    def log(self, row: dict[str, float]) -> None: ...

    def close(self, folder: RunFolder) -> None:
        """Record the results, if the run has finished."""


@dataclass
class Wandb:
    project: str = "metriclab"
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    mode: Literal["auto", "online", "offline"] = "auto"
    log_model: bool = False

    def open(self, folder: RunFolder, step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        mode: Any = os.environ.get("WANDB_MODE", "auto") if self.mode == "auto" else self.mode
        if mode in ("auto", "online"):
            mode = "online" if wandb.login(prompt=False, verify=False) else "offline"
        self.run = wandb.init(
            project=self.project,
            entity=self.entity,
            group=self.group,
            name=self.name or folder.path.resolve().name,
            id=os.environ["WANDB_RUN_ID"] if "WANDB_SWEEP_ID" in os.environ else folder.record()["id"],
            resume="allow" if mode == "online" else None,
            dir=folder.path,
            config=folder.config(),
            mode=mode,
            settings=wandb.Settings(silent=True, console="off"),
        )
        # Our own axis, since wandb drops the steps that a resumed run does again.
        self.run.define_metric("*", step_metric="step")
        if mode == "offline":
            files = f"{shlex.quote(str(folder.path))}/wandb/offline-*"
            say(f"wandb is offline. To upload this run: wandb login && wandb sync {files}")
        elif mode == "online":
            say(f"wandb: {self.run.url}")

    def log(self, row: dict[str, float]) -> None:
        self.run.log(row)

    def close(self, folder: RunFolder) -> None:
        try:
            if folder.finished:
                self._record_results(folder)
        finally:
            self.run.finish(exit_code=int(not folder.finished))

    def _record_results(self, folder: RunFolder) -> None:
        import wandb

        self.run.summary.update(final_scores(folder))
        if picture := retrieval_picture(folder):
            self.run.log({"retrieval": wandb.Image(picture)})
        if self.log_model:
            model = wandb.Artifact(f"model-{self.run.id}", type="model")
            for path in folder.path.glob("model.*"):
                model.add_file(str(path))
            self.run.log_artifact(model)


@dataclass
class TensorBoard:
    def __post_init__(self) -> None:
        if not find_spec("tensorboard"):
            raise InputError(
                f"logger=tensorboard needs TensorBoard: {sys.executable} -m pip install tensorboard"
            )

    def open(self, folder: RunFolder, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=step + 1 if step else 0)

    def log(self, row: dict[str, float]) -> None:
        for name, value in row.items():
            if name != "step":
                self.writer.add_scalar(name, value, row["step"])

    def close(self, folder: RunFolder) -> None:
        if folder.finished:
            self.log(final_scores(folder) | {"step": folder.config()["trainer"]["max_steps"]})
        self.writer.close()


def final_scores(folder: RunFolder) -> dict[str, float]:
    metrics = folder.metrics()
    parts = {"best_step": metrics["step"], "best_val": metrics["val"]} | {
        part: metrics[part] for part in ("test", "baseline")
    }
    return {
        name.replace(".", "/", 1): value
        for name, value in flatten(parts).items()
        if isinstance(value, int | float)
    }


@contextmanager
def reporting_to(
    dashboard: Dashboard | None, folder: RunFolder, step: int
) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield a function that logs a row. After a failure it says so once, and logs no more."""

    def attempt(action: Callable[[Dashboard], None], quietly: bool = False) -> bool:
        try:
            if dashboard is not None:
                action(dashboard)
        except Exception as error:
            if not quietly:
                say(f"The dashboard failed ({error}). The run goes on; see {folder.curves_file}.")
            return False
        return True

    working = attempt(lambda board: board.open(folder, step))

    def log(row: dict[str, float]) -> None:
        nonlocal working
        working = working and attempt(lambda board: board.log(row))

    try:
        yield log
    finally:
        attempt(lambda board: board.close(folder), quietly=not working)
