"""What happens between steps: health checks, logging, validation, checkpoints and stop signals."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from metriclab.console import progress_bar, say
from metriclab.heap import memory_reused
from metriclab.runs.folder import RunFolder
from metriclab.training.checkpoint import load_checkpoint, save_checkpoint
from metriclab.training.curves import Curves
from metriclab.training.health import Health
from metriclab.training.loader import BatchStream
from metriclab.training.module import MetricModule, weights_of
from metriclab.training.settings import TrainerSettings
from metriclab.training.signals import HeldSignals

Scores = dict[str, float]
Listener = Callable[[dict[str, float]], None]  # gets each row of the curves


@dataclass(frozen=True)
class Best:
    """The best model so far on validation MAP@R. With no weights, that is the baseline."""

    step: int
    scores: Scores | None
    weights: dict[str, Tensor] | None


class Supervisor(Callback):
    def __init__(
        self,
        module: MetricModule,
        stream: BatchStream,
        folder: RunFolder,
        settings: TrainerSettings,
        validate: Callable[[int], Scores] | None,
    ) -> None:
        self.module, self.stream, self.folder, self.settings = module, stream, folder, settings
        self.validate, self.rank = validate, module.rank
        self.listeners: Sequence[Listener] = ()
        self.val_every = (
            max(1, -(-module.max_steps // 5)) if settings.val_every == "auto" else settings.val_every
        )
        self.health = Health(module.max_steps, needs_pairs=module.miner is not None)
        self.resumed = self.rank.first_does(lambda: load_checkpoint(folder.checkpoint))
        if self.resumed:
            module.step = self.resumed["step"]
            module.load_state_dict(self.resumed["state_dict"])
            stream.load_state_dict(self.resumed["batches"])
            self.best = Best(**self.resumed["best"])
            say(f"Resuming after step {module.step}.")
        self.curves = (
            Curves(folder.curves_file, (self.resumed or {}).get("curves", ())) if self.rank.is_first else None
        )

    def begin(self, baseline: Scores | None, start: Scores | None) -> None:
        """Set the validation score to beat: the baseline's or, if better, that of a fitted start."""
        self.best = Best(0, baseline, None)
        if start:
            self._consider(start)
        self._log({"step": 0} | _prefixed("val", start or baseline or {}))

    def fit(self, trainer: Trainer) -> Best:
        module = self.module
        self.stream.steps = range(module.step, module.max_steps)
        if self.stream.steps:
            if not self.resumed:
                self._start_sampler()
            trainer.callbacks = [self]  # type: ignore[attr-defined]
            module.train()
            bar = progress_bar("Training", module.step)
            with HeldSignals() as self.signals, closing(self.stream), memory_reused(), bar as self.progress:
                trainer.fit(module, self.stream)
            module.to(self.rank.device)  # Lightning moves it to the CPU when it is done
        return self.best if self.validate else Best(module.step, None, weights_of(module.network))

    def _start_sampler(self) -> None:
        began = time.monotonic()
        self.stream.sampler.start(self.stream.embed)
        if (seconds := time.monotonic() - began) > 1:
            say(f"The miner embedded the training images in {seconds:.0f} s.")

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.rank.fix_order_of_sums(trainer.strategy.model)
        self.began = self.saved = time.monotonic()
        if self.resumed:
            trainer.optimizers[0].load_state_dict(self.resumed["optimizer"])
            if self.resumed["precision"]:  # `auto` may need a loss scaler here that it had no use for before
                trainer.precision_plugin.load_state_dict(self.resumed["precision"])
            self.resumed = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        module = self.module
        module.step = step = module.step + 1
        self.health.note(module.last[1].total, module.last[0].embeddings)
        self.progress(step, module.max_steps)

        milestone = step % self.val_every == 0 or step == module.max_steps
        if milestone or step % self.settings.log_every == 0:
            row = {"step": step} | self._measure(trainer)
            if milestone:
                self.health.vouch(step, module)
                row |= _prefixed("val", self._consider(self.validate(step)) if self.validate else {})
                self._announce(row)
            self._log(row)

        overdue = time.monotonic() - self.saved >= 60 * self.settings.checkpoint_minutes
        signals, clocks = zip(*self.rank.everyone((self.signals.take(), overdue)), strict=True)
        stops = list(dict.fromkeys(number for received in signals for number in received))
        if stops or any(clocks) or milestone:
            self.health.vouch(step, module)
            if stops or not self.health.collapsed:  # a state in doubt must not replace a good one
                self._save(trainer)
        if stops:
            how = f"Run the same command with run_dir={self.folder.path} to go on."
            say(f"Asked to stop, and saved after step {step}. {how}")
            self.signals.deliver(stops)

    def _measure(self, trainer: Trainer) -> dict[str, float]:
        self.health.look(self.module.step)
        batch, score = self.module.last
        tensors = {"loss": score.total.detach()} | score.parts | batch.diagnostics()
        values = dict(
            zip(tensors, torch.stack([value.float() for value in tensors.values()]).tolist(), strict=True)
        )
        self.health.require_pairs(self.module.step, values["usable_anchors"])
        return _prefixed("train", values | {"lr": trainer.optimizers[0].param_groups[0]["lr"]})

    def _consider(self, scores: Scores) -> Scores:
        assert self.best.scores
        if scores["map@r"] > self.best.scores["map@r"]:
            self.best = Best(self.module.step, scores, weights_of(self.module.network))
        return scores

    def _announce(self, row: dict[str, float]) -> None:
        step, steps = self.module.step, self.stream.steps
        left = timedelta(
            seconds=round((time.monotonic() - self.began) / (step - steps.start) * (steps.stop - step))
        )
        score = f"  validation MAP@R {100 * row['val/map@r']:.1f}" if "val/map@r" in row else ""
        place = f"{step:>{len(str(steps.stop))}}/{steps.stop}"
        say(f"step {place}  loss {row['train/loss']:.4f}{score}  {left} left")

    def _log(self, row: dict[str, float]) -> None:
        if self.curves:
            self.curves.add(row)
            for listener in self.listeners:
                listener(row)

    def _save(self, trainer: Trainer) -> None:
        state = {
            "step": self.module.step,
            "state_dict": self.module.state_dict(),
            "optimizer": trainer.optimizers[0].state_dict(),
            "precision": trainer.precision_plugin.state_dict(),
            "batches": self.stream.state_dict(),
            "best": vars(self.best),
            "curves": self.curves and self.curves.rows,
        }
        self.rank.first_does(lambda: save_checkpoint(self.folder.checkpoint, state))
        self.saved = time.monotonic()


def _prefixed(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items() if name not in ("queries", "skipped")}
