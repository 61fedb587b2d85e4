"""What every `auto` becomes: a pure function of the settings, and of facts about data, model and machine."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from metriclab.errors import InputError
from metriclab.experiments.features import AUTO_CACHE_BYTES
from metriclab.experiments.sections import Auto, TrainerSettings
from metriclab.experiments.settings import Settings
from metriclab.models.backbone import Backbone
from metriclab.runs.config import Config, flatten
from metriclab.training.datamodule import batches_per_epoch
from metriclab.training.distributed import PRECISIONS

T = TypeVar("T")
EPOCHS = 8


@dataclass(frozen=True)
class Facts:
    """What the settings cannot know."""

    train_rows: int
    held_out_rows: int
    classes: int
    width: int  # of the features that enter the head
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    cores: int = 1
    image_size: int | None = None  # of photos, from `image_size`: the backbone had to be built for it
    head_dim: int | None = None  # of the user's own head
    pretrained: bool = True
    partly_frozen: bool = False  # by the user's own code
    batch_norm: bool = False
    transformer_blocks: int = 0  # of a plain vision transformer
    token_bytes: tuple[int, int] = (0, 0)  # that it has for a training image, and for any other


@dataclass(frozen=True)
class Resolved:
    """The value of each setting that may be `auto`, and `config` with all of them written in."""

    train_blocks: int | None
    drop_tokens: float
    freeze_batch_norm: bool
    cache_features: bool  # the head alone trains, on features that are computed once
    cache_tokens: bool
    dim: int
    lr: float
    head_lr: float
    loss_lr: float
    max_steps: int
    val_every: int
    workers: int
    keep_start: bool
    config: Config


def image_size(settings: Settings, expected: int, photos: float) -> int:
    """The size that the weights expect, up to 224, but little more than the `photos`' shorter side."""
    unit = size_unit(settings.backbone)
    return _or(settings.data.image_size, min(expected, 224, unit * max(math.ceil(photos / unit), 2)))


def size_unit(backbone: Backbone | None) -> int:
    """The sizes that are chosen for the user are multiples of this."""
    return 28 if backbone and "patch14" in backbone.name else 32


def resolve(settings: Settings, facts: Facts) -> Resolved:
    """The same settings and facts give the same result, however the settings were typed."""
    backbone, data, trainer = settings.backbone, settings.data, settings.trainer
    fine_tunes = backbone is not None and not backbone.frozen
    blocks, dropped = _transformer_savings(settings, facts)
    on_features = not fine_tunes and (data.cache_features if facts.image_size else backbone is None)
    on_features &= data.transform is None
    on_tokens = _caches_tokens(settings, facts, bool(blocks and blocks < facts.transformer_blocks))
    # On a CPU, workers would only take cores from the network.
    decodes = facts.image_size and facts.device != "cpu" and not (on_features or on_tokens)
    factor = 100 if "SGD" in str(flatten(settings.config).get("optimizer._target_")) else 1
    lr = _or(settings.optimizer.lr, factor * (_learning_rate(facts, blocks) if fine_tunes else 5e-4))
    epoch = _steps_per_epoch(settings, facts.train_rows)
    steps = _steps(settings, facts.train_rows, epoch, least=300 if on_features else 100)
    dim = facts.head_dim or _or(settings.head.dim if settings.head else "auto", min(facts.width, 512))
    values: dict[str, Any] = {
        "train_blocks": blocks,
        "drop_tokens": dropped,
        "freeze_batch_norm": _or(backbone.freeze_batch_norm if backbone else False, facts.pretrained),
        "cache_features": on_features,
        "cache_tokens": on_tokens,
        "dim": dim,
        "lr": lr,
        "head_lr": _or(settings.optimizer.head_lr, lr),
        "loss_lr": _or(settings.optimizer.loss_lr, 1e-2 * factor),
        "max_steps": steps,
        "val_every": _or(trainer.val_every, max(1, _validation_interval(trainer, steps, epoch))),
        "workers": _or(trainer.workers, min(8, max(1, facts.cores // trainer.devices - 1)) if decodes else 0),
        # Scores on a part of the validation set cannot be compared with the start's.
        "keep_start": _or(settings.run.keep_start, trainer.limit_val_batches is None),
    }
    # Any part may leave an argument of these names to the run.
    given: dict[str, Any] = {"num_classes": facts.classes, "in_features": facts.width}
    given |= {"embedding_dim": dim, "embedding_size": dim, "image_size": facts.image_size}
    given |= {"total_steps": steps, "total_iters": steps, "T_max": steps}
    given |= {"step_size": max(1, math.ceil(steps / 3)), "steps_per_epoch": epoch}
    given |= {"accelerator": facts.device, "precision": PRECISIONS[facts.dtype]}
    config = filled_in(settings.config, values | given)
    asked, now = flatten(settings.config), flatten(config)
    config["resolved"] = [name for name in asked if asked[name] == "auto" != now[name]]
    return Resolved(**values, config=config)


def filled_in(node: Any, values: dict[str, Any]) -> Any:
    """`node` with a value for each `auto`, at any depth, whose key `values` has."""
    if isinstance(node, dict):
        return {key: _or(filled_in(value, values), values.get(key, "auto")) for key, value in node.items()}
    return [filled_in(item, values) for item in node] if isinstance(node, list) else node


def _transformer_savings(settings: Settings, facts: Facts) -> tuple[int | None, float]:
    """A pretrained one gains most of what it can from its last third, and from half of the patches."""
    if not (backbone := settings.backbone):
        return None, 0.0
    total = facts.transformer_blocks if facts.pretrained and not backbone.frozen else 0
    blocks = _or(backbone.train_blocks, math.ceil(total / 3) or None)
    only_late_blocks = blocks and blocks <= total / 2  # the early ones suffer from the loss of patches
    return blocks, _or(backbone.drop_tokens, 0.5 if only_late_blocks else 0.0)


def _learning_rate(facts: Facts, train_blocks: int | None) -> float:
    """For AdamW. Transformers forget their pretraining sooner than convolutional networks do."""
    if not facts.pretrained:
        return 3e-3
    return 5e-5 if facts.batch_norm else 4e-5 if train_blocks or facts.partly_frozen else 2e-5


def _steps_per_epoch(settings: Settings, rows: int) -> int:
    accumulated, limit = settings.trainer.accumulate_grad_batches, settings.trainer.limit_train_batches
    batches = batches_per_epoch(rows, settings.run.batch_size, accumulated)
    if limit is not None:
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    if not batches or batches % accumulated:
        raise InputError(f"trainer.limit_train_batches must leave whole steps, not {batches} batches.")
    return batches // accumulated


def _steps(settings: Settings, rows: int, epoch: int, least: int) -> int:
    trainer = settings.trainer
    if trainer.max_epochs is None:
        usual = EPOCHS * rows // (settings.run.batch_size * trainer.accumulate_grad_batches)
        return _or(trainer.max_steps, min(max(usual, least), 10_000))
    return min(trainer.max_epochs * epoch, _or(trainer.max_steps, trainer.max_epochs * epoch))


def _validation_interval(trainer: TrainerSettings, steps: int, epoch: int) -> int:
    """In steps, also where Lightning's arguments give it: by epochs, it would not validate the last step."""
    interval, epochs = trainer.val_check_interval, trainer.check_val_every_n_epoch
    if isinstance(interval, int):
        return math.ceil(interval / trainer.accumulate_grad_batches)
    if isinstance(interval, float) or epochs:
        return int((interval if isinstance(interval, float) else 1) * (epochs or 1) * epoch)
    return math.ceil(steps / 5)


def _caches_tokens(settings: Settings, facts: Facts, has_fixed_blocks: bool) -> bool:
    """Whether to train on what a transformer's fixed blocks gave once, in place of augmented images."""
    data = settings.data
    possible = has_fixed_blocks and bool(facts.image_size) and data.cache_features
    augments = data.has_own_augmentation
    size = facts.train_rows * facts.token_bytes[0] + facts.held_out_rows * facts.token_bytes[1]
    cached = _or(data.cache_tokens, possible and not augments and size <= AUTO_CACHE_BYTES)
    if cached and augments:
        raise InputError("Cached tokens cannot be cropped or flipped. Add data.cache_tokens=false.")
    if cached and not possible:
        raise InputError(
            "data.cache_tokens=true needs data.cache_features=true and a transformer whose first blocks "
            "do not train, such as backbone=dinov2_small backbone.train_blocks=4."
        )
    return cached


def _or(value: T | Auto, usual: T) -> T:
    return usual if value == "auto" else value
