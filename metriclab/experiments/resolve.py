"""What every `auto` becomes: one pure function of the settings, and of facts about data, model and machine."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from metriclab.data.transforms import Augmentation
from metriclab.errors import InputError
from metriclab.experiments.features import MODEST_BYTES
from metriclab.experiments.settings import Auto, Settings
from metriclab.runs.config import Config, flatten
from metriclab.training.datamodule import batches_per_epoch
from metriclab.training.ranks import PRECISIONS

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
    files: bool = False  # whether the inputs are photos that we decode, and can cache by their bytes
    image_size: int | None = None  # from `image_size`, since the backbone must be built for it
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
    """The size that the weights expect, up to 224, but no more than the photos' shorter side has pixels for."""
    unit = 28 if settings.backbone and "patch14" in settings.backbone.name else 32
    return _or(settings.data.image_size, min(expected, 224, unit * max(math.ceil(photos / unit), 2)))


def resolve(settings: Settings, facts: Facts) -> Resolved:
    """The same settings and facts give the same result, however the settings were typed."""
    run, backbone, trainer, total = (
        settings.run,
        settings.backbone,
        settings.trainer,
        facts.transformer_blocks,
    )
    fine_tunes = backbone is not None and not backbone.frozen
    blocks, dropped, freeze_batch_norm = None, 0.0, False
    if backbone:
        # A pretrained transformer gains most of what it can from its last third, and from half of the
        # patches, whose loss its early blocks would suffer from.
        adapts = total and fine_tunes and facts.pretrained
        blocks = _or(backbone.train_blocks, math.ceil(total / 3) if adapts else None)
        dropped = _or(backbone.drop_tokens, 0.5 if adapts and blocks and blocks <= total / 2 else 0.0)
        freeze_batch_norm = _or(backbone.freeze_batch_norm, facts.pretrained)
    on_features = not fine_tunes and (settings.data.cache_features if facts.files else backbone is None)
    on_features &= settings.data.transform is None
    on_tokens = _caches_tokens(settings, facts, has_fixed_blocks=bool(blocks and blocks < total))

    if not fine_tunes:
        usual = 5e-4
    elif not facts.pretrained:
        usual = 3e-3
    else:  # transformers forget their pretraining at lower learning rates than convolutional networks do
        usual = 5e-5 if facts.batch_norm else 4e-5 if blocks or facts.partly_frozen else 2e-5
    factor = 100 if "SGD" in str(flatten(settings.config).get("optimizer._target_")) else 1
    lr = _or(settings.optimizer.lr, usual * factor)
    head_lr, loss_lr = _or(settings.optimizer.head_lr, lr), _or(settings.optimizer.loss_lr, 1e-2 * factor)

    accumulated = trainer.accumulate_grad_batches
    steps = min(
        max(EPOCHS * facts.train_rows // run.batch_size // accumulated, 300 if on_features else 100), 10_000
    )
    steps = _or(trainer.max_steps, steps)
    if trainer.max_epochs:
        by_epochs = (
            trainer.max_epochs
            * batches_per_epoch(facts.train_rows, run.batch_size, accumulated)
            // accumulated
        )
        steps = min(by_epochs, _or(trainer.max_steps, by_epochs))
    val_every = _or(trainer.val_every, max(1, math.ceil(steps / 5)))
    # On a CPU, workers would only take cores from the network.
    decodes = facts.files and facts.device != "cpu" and not (on_features or on_tokens)
    workers = _or(trainer.workers, min(8, max(1, facts.cores // trainer.devices - 1)) if decodes else 0)
    dim = facts.head_dim or _or(settings.head.dim if settings.head else "auto", min(facts.width, 512))
    keep_start = _or(run.keep_start, True)

    values = (
        {
            "keep_start": keep_start,
            "backbone.train_blocks": blocks,
            "backbone.drop_tokens": dropped,
            "backbone.freeze_batch_norm": freeze_batch_norm,
            "data.image_size": facts.image_size,
            "data.cache_tokens": on_tokens,
            "head.dim": dim,
            "optimizer.lr": lr,
            "optimizer.head_lr": head_lr,
            "optimizer.loss_lr": loss_lr,
            "trainer.max_steps": steps,
            "trainer.val_every": val_every,
            "trainer.accelerator": facts.device,
            "trainer.precision": PRECISIONS[facts.dtype],
            "trainer.workers": workers,
            "num_classes": facts.classes,
            "in_features": facts.width,
            "step_size": max(1, math.ceil(steps / 3)),
        }
        | dict.fromkeys(("embedding_dim", "embedding_size"), dim)
        | dict.fromkeys(("total_steps", "T_max"), steps)
    )
    config = filled_in(settings.config, values)
    now = flatten(config)
    config["resolved"] = [
        name for name, value in flatten(settings.config).items() if value is not now[name] and value == "auto"
    ]
    return Resolved(
        blocks, dropped, freeze_batch_norm, on_features, on_tokens, dim, lr, head_lr, loss_lr, steps, val_every, workers, keep_start, config
    )  # fmt: skip


def filled_in(node: Any, values: dict[str, Any], name: str = "") -> Any:
    """`node` with a value for each `auto` that `values` has by its dotted name, or by its last part."""
    if isinstance(node, dict):
        return {key: filled_in(value, values, f"{name}.{key}".lstrip(".")) for key, value in node.items()}
    if isinstance(node, str) and node == "auto":
        return values.get(name, values.get(name.rpartition(".")[2], node))
    return node


def _caches_tokens(settings: Settings, facts: Facts, has_fixed_blocks: bool) -> bool:
    """Whether to train on what a transformer's fixed blocks gave once, in place of augmented images."""
    data = settings.data
    possible = has_fixed_blocks and facts.files and data.cache_features
    augments = data.transform is not None or data.augmentation not in (None, Augmentation())
    size = facts.train_rows * facts.token_bytes[0] + facts.held_out_rows * facts.token_bytes[1]
    cached = _or(data.cache_tokens, possible and not augments and size <= MODEST_BYTES)
    if cached and augments:
        raise InputError("Cached tokens cannot be cropped or flipped. Add data.cache_tokens=false.")
    if cached and not possible:
        raise InputError(
            "data.cache_tokens=true needs data.cache_features=true and a transformer whose first blocks "
            "do not train, such as backbone=dinov2_small backbone.train_blocks=4."
        )
    return cached


def _or(value: T | Auto, usual: T) -> T:
    return usual if value == "auto" else value  # type: ignore[return-value]
