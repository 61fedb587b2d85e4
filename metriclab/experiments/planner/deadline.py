"""Ends training in time on a machine that has become slower since it was measured."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from metriclab.console import say
from metriclab.experiments.planner import clock
from metriclab.runs.config import with_values
from metriclab.runs.folder import RunFolder


class Deadline(Callback):
    """Makes the first step after `time` the last. The stored config then says so, and repeats this run."""

    def __init__(self, time: float, folder: RunFolder) -> None:
        self.time, self.folder = time, folder

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        step = trainer.global_step + 1
        if trainer.strategy.broadcast(clock.now() > self.time) and step < trainer.max_steps:
            trainer.should_stop = True
            say(f"The machine is slower than it was measured to be, so training ends at step {step}.")
            if trainer.is_global_zero:
                self.folder.write_config(with_values(self.folder.config(), {"trainer.max_steps": step}))
