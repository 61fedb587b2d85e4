"""`last.ckpt`: a Lightning checkpoint that is written in one step, checked when read, and runs no code."""

import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from metriclab.console import say
from metriclab.errors import InputError, RunError
from metriclab.storage import atomic_write, require_format
from metriclab.training.distributed import Rank
from metriclab.training.signals import HeldSignals
from metriclab.training.steps import AfterStep, validates_after

FORMAT = 2


class AtomicCheckpoints(TorchCheckpointIO):
    """A Trainer plugin. A kill or a full disk leaves the previous file whole, and damage is refused by name.

    Args:
        loaded: A checkpoint that has been read already, to hand over in place of the first file asked for.
    """

    def __init__(self, loaded: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.loaded = loaded

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with atomic_write(path) as scratch:
                with scratch.open("wb") as file:
                    torch.save(checkpoint | {"format": FORMAT}, file)
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(scratch):
                    raise InputError(
                        f"A state_dict holds a {unsafe[0]}, but a checkpoint may hold only tensors "
                        "and plain values. Convert it there."
                    )
        except (OSError, RuntimeError) as error:
            cause = error.__context__ or error  # torch reports a failed write as its own bookkeeping error
            kept = "The previous checkpoint is whole: run" if path.exists() else "Run"
            raise RunError(
                f"Could not write {path} ({cause}). {kept} the same command with run_dir={path.parent} once "
                "there is room."
            ) from error

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        loaded, self.loaded = self.loaded, None
        return loaded or load_checkpoint(Path(path))


def load_checkpoint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch writes checksums, but does not read them
                raise zipfile.BadZipFile
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler raises whatever a stray byte leads it to
            raise InputError(f"{path} is damaged. Delete it to start this run again from step 0.") from error
    require_format(state.get("format") if isinstance(state, dict) else None, FORMAT, path)
    return state


class LastCheckpoint(AfterStep, Checkpoint):
    """Saves after each validation, every `minutes` minutes, and before obeying one of `signals`.

    With None for `minutes`, it saves only for a signal.
    Without a signal it saves only if `is_healthy`, since a state in doubt must not replace a good one.
    """

    def __init__(
        self, path: Path, minutes: float | None, signals: HeldSignals, is_healthy: Callable[[Trainer], bool]
    ) -> None:
        self.path, self.minutes, self.signals, self.is_healthy = path, minutes, signals, is_healthy
        self.stopped = False  # early, as by another callback; a resumed run must not train on

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop |= self.stopped

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.signals.install()  # Lightning's SIGTERM handler saves nothing, and exits with 0
        self.rank, self.saved = Rank.of(trainer), time.monotonic()

    def after_step(self, trainer: Trainer, module: Any, validated: bool) -> None:
        overdue = time.monotonic() - self.saved >= 60 * (self.minutes or 0)
        signals, clocks = zip(*self.rank.all_gather((self.signals.take(), overdue)), strict=True)
        stops = list(dict.fromkeys(number for received in signals for number in received))
        due = any(clocks) or validated or validates_after(trainer, trainer.global_step)
        if (stops or (due and self.minutes is not None)) and (self.is_healthy(trainer) or stops):
            self.stopped = trainer.should_stop
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved = time.monotonic()
        if stops:
            how = f"Run the same command with run_dir={self.path.parent} to go on."
            say(f"Asked to stop, and saved after step {trainer.global_step}. {how}")
            self.signals.deliver(stops)

    def state_dict(self) -> dict[str, Any]:
        return {"stopped": self.stopped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.stopped = state_dict["stopped"]
