"""A progress bar, and a line for each validation."""

import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from pytorch_lightning import Trainer

from metriclab.console import progress_bar, say
from metriclab.training.steps import AfterStep, validates_after


class Progress(AfterStep):
    """Shows a progress bar, and prints the loss, the score and the time left after each validation."""

    def __init__(self) -> None:
        self.open = ExitStack()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.start_time, self.first_step = time.monotonic(), trainer.global_step
        self.show = self.open.enter_context(progress_bar("Training", self.first_step))

    def after_step(self, trainer: Trainer, module: Any, validated: bool) -> None:
        step, steps = trainer.global_step, trainer.max_steps
        self.show(step, steps)
        if validated or validates_after(trainer, step):
            left = round(
                (time.monotonic() - self.start_time) / max(step - self.first_step, 1) * (steps - step)
            )
            loss = f"  loss {trainer.callback_metrics.get('train/loss', float('nan')):.4f}"
            score = f"  validation MAP@R {100 * module.scores['map@r']:.1f}" if validated else ""
            say(f"step {step:>{len(str(steps))}}/{steps}{loss}{score}  {timedelta(seconds=left)} left")

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.open.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.open.close()
