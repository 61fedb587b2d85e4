"""Which steps are logged, and which validated. A step's number counts from 1, once it is done."""

from typing import Any

from pytorch_lightning import Callback, Trainer


def validates_after(trainer: Trainer, step: int) -> bool:
    """Whether `step` is the last, or one after which a Trainer that counts steps validates."""
    batches, interval = step * trainer.accumulate_grad_batches, trainer.val_check_interval
    by_steps = trainer.check_val_every_n_epoch is None and isinstance(interval, int)
    return trainer.should_stop or (by_steps and batches % interval == 0)


def is_logged(trainer: Trainer, step: int) -> bool:
    """Whether `step` is logged. Logging takes as long as a small model's step, so most steps skip it."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return (every and step % every == 0) or validates_after(trainer, step)


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    """Whether the optimizer steps after this batch."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


class AfterStep(Callback):
    """A callback that acts when a step is over, together with its validation if one is due."""

    def after_step(self, trainer: Trainer, module: Any, validated: bool) -> None:
        raise NotImplementedError

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        validates = validates_after(trainer, trainer.global_step) and trainer.enable_validation
        if ends_step(trainer, batch_idx) and not validates:
            self.after_step(trainer, module, validated=False)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self.after_step(trainer, module, validated=bool(module.scores))
