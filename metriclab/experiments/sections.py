"""The sections of a config that hold plain values, as typed dataclasses. They load no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from metriclab.data.decoding import REVISION
from metriclab.data.transforms import Augmentation, Preprocessing
from metriclab.errors import InputError
from metriclab.experiments.components import take
from metriclab.experiments.planner.clock import seconds_of
from metriclab.range_checks import require_count, require_within
from metriclab.runs.config import Config

Auto = Literal["auto"]
Precision = Literal["auto", 32, "32", "32-true", "bf16", "bf16-mixed", 16, "16", "fp16", "16-mixed"]
_MAY_BE_ZERO = ("max_steps", "checkpoint_minutes", "workers", "gradient_clip_val", "limit_val_batches")


@dataclass(frozen=True)
class RunSettings:
    """The settings at the top level of a config."""

    seed: int
    batch_size: int
    per_class: int
    memory: int
    chunk_size: int | None
    keep_start: bool | Auto
    score_test: bool
    init_from: str | None
    run_dir: str | None
    time_limit: Any = None

    def __post_init__(self) -> None:
        if self.time_limit is not None:
            seconds_of(self.time_limit)
        for name, least in {"seed": 0, "batch_size": 2, "per_class": 1, "memory": 0, "chunk_size": 1}.items():
            if (value := getattr(self, name)) is not None and not least <= value < 2**32:
                raise InputError(f"{name} must be from {least} to 2³² − 1, not {value}.")


@dataclass(frozen=True)
class DataSettings:
    """The settings that all data sets share. The other `data` settings go to the reader."""

    val_fraction: float = 0.2
    test_fraction: float = 0.2
    split_seed: int = 0
    fold: int = 0
    detect_catch_all: bool = True
    set_aside: Sequence[str | int] = ()
    train_images: int | None = None
    image_size: int | Auto = "auto"
    train_size: int | None = None
    resize: Literal["crop", "squash"] = "squash"
    augmentation: Augmentation | None = None
    transform: Callable | None = None
    revision: int = REVISION
    cache_features: bool = True
    cache_tokens: bool | Auto = "auto"
    skip_broken: bool = False

    def __post_init__(self) -> None:
        if self.image_size != "auto":
            Preprocessing(self.image_size)  # refuses a size out of range
        if self.train_images is not None:
            require_count("data.train_images", self.train_images, least=8)  # of two classes at least
        if self.train_size is not None:
            require_count("data.train_size", self.train_size)
        if not isinstance(self.augmentation, Augmentation | None) or isinstance(self.transform, dict):
            raise InputError("Name a transform of your own as data.transform, with a _target_.")

    @property
    def has_own_augmentation(self) -> bool:
        """Whether the user has changed how training photos vary, which rules cached tokens out."""
        return self.transform is not None or self.augmentation not in (None, Augmentation())


@dataclass(frozen=True)
class OptimizerSettings:
    """The other `optimizer` settings go to the optimizer."""

    lr: float | Auto = "auto"
    head_lr: float | Auto = "auto"
    loss_lr: float | Auto = "auto"
    warmup: float = 0.05

    def __post_init__(self) -> None:
        for name in ("lr", "head_lr", "loss_lr"):
            if (value := getattr(self, name)) != "auto" and not 0 <= value < float("inf"):
                raise InputError(f"optimizer.{name} must be 0 or more, not {value}.")
        require_within("optimizer.warmup", self.warmup, 0, 1)


@dataclass(frozen=True)
class TrainerSettings:
    """The other `trainer` settings go to Lightning's Trainer as they are."""

    max_steps: int | Auto = "auto"
    max_epochs: int | None = None
    val_every: int | Auto = "auto"
    log_every: int = 10
    checkpoint_minutes: float = 2.0
    keep_checkpoint: bool = False
    gradient_clip_val: float | None = None
    accumulate_grad_batches: int = 1
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: int = 1
    num_nodes: int = 1
    precision: Precision = "auto"
    sync_batch_norm: bool = False
    workers: int | Auto = "auto"
    # Lightning's own, which the schedule, the validations or the checkpoint must follow.
    check_val_every_n_epoch: int | None = None
    val_check_interval: Any = None
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    enable_checkpointing: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = int(name not in _MAY_BE_ZERO and type(value) is int)
            if type(value) in (int, float) and value < least:
                raise InputError(f"trainer.{name} must be {least} or more, not {value}.")
        if self.val_every != "auto" and (self.check_val_every_n_epoch or self.val_check_interval):
            raise InputError("trainer.val_every says when to validate already. Set it to auto.")

    @property
    def val_time(self) -> Any:
        """The time between validations, if they go by the clock."""
        return None if isinstance(self.val_check_interval, int | float) else self.val_check_interval

    @property
    def processes(self) -> int:
        return self.devices * self.num_nodes


def check_plain_values(config: Config) -> None:
    """Refuse a wrong number or word at once. Parts that name a class are left to `Settings`."""
    sections = {"data": DataSettings, "trainer": TrainerSettings, "optimizer": OptimizerSettings}
    for name, kind in {"": RunSettings, **sections}.items():
        if isinstance(node := config[name] if name else config, dict):
            parts = {key for key, value in node.items() if name and "'_target_'" in repr(value)}
            take(kind, {key: value for key, value in node.items() if key not in parts}, name)
