"""A config as typed settings. Making them checks every name, before any data is read."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from pytorch_lightning import Trainer
from torch import nn

from metriclab.data.decoding import REVISION
from metriclab.data.transforms import Augmentation, Preprocessing
from metriclab.errors import InputError, unknown
from metriclab.evaluation import Evaluator
from metriclab.experiments.components import build, check, locate, signature_of, take
from metriclab.experiments.config import PairingError
from metriclab.models.backbone import Backbone
from metriclab.models.heads import LinearHead
from metriclab.models.own import OPTIONS, OwnBackbone
from metriclab.models.precision import Precision
from metriclab.ranges import require_count, require_within
from metriclab.runs.config import Config

Auto = Literal["auto"]


@dataclass(frozen=True)
class RunSettings:
    seed: int
    batch_size: int
    per_class: int
    memory: int
    chunk_size: int | None
    keep_start: bool | Auto
    score_test: bool
    init_from: str | None
    run_dir: str | None

    def __post_init__(self) -> None:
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

    def __post_init__(self) -> None:
        for field in fields(self):
            value, may_be_zero = getattr(self, field.name), ("max_steps", "checkpoint_minutes", "workers")
            least = int(field.name not in (*may_be_zero, "gradient_clip_val"))
            if type(value) in (int, float) and value < least:
                raise InputError(f"trainer.{field.name} must be {least} or more, not {value}.")

    @property
    def processes(self) -> int:
        return self.devices * self.num_nodes


@dataclass(frozen=True)
class Settings:
    """What a config asks for. Parts that depend on the data are checked, and stay nodes of `config`."""

    config: Config
    run: RunSettings
    data: DataSettings
    reader: Config
    backbone: Backbone | None
    head: LinearHead | None  # None for the user's own module
    optimizer: OptimizerSettings
    optimizer_node: Any
    trainer: TrainerSettings
    trainer_arguments: Config
    evaluator: Evaluator

    @classmethod
    def of(cls, config: Config) -> Self:
        # Where the user's own classes may lie. They go last, so as to shadow nothing.
        sys.path.extend(
            path for path in (config["config_dir"], str(Path.cwd())) if path and path not in sys.path
        )
        run, (data, reader) = take(RunSettings, config, "")[0], take(DataSettings, config["data"], "data")
        if data.transform and "augmentation" not in config["data"]:  # not photos of ours, so the reader's own
            data, reader = replace(data, transform=None), reader | {"transform": config["data"]["transform"]}
        trainer, arguments = take(TrainerSettings, config["trainer"], "trainer")
        for name in arguments.keys() - (taken := signature_of(Trainer)[0].keys() - {"logger", "callbacks"}):
            raise unknown(
                "setting", f"trainer.{name}", [f"trainer.{key}" for key in {*taken, *vars(trainer)}]
            )
        if run.batch_size % trainer.processes:
            raise InputError(f"{trainer.processes} devices cannot share batch_size={run.batch_size} evenly.")
        optimizer, factory = OptimizerSettings(), config["optimizer"]
        if not (callable(factory) or isinstance(factory, dict)):
            raise InputError(
                "Give what makes the optimizer, such as functools.partial(torch.optim.SGD, lr=0.1)."
            )
        if isinstance(factory, dict):
            optimizer, factory = take(OptimizerSettings, factory, "optimizer")
        nodes = config | {"data": reader, "optimizer": factory}
        for group in ("data", "head", "loss", "sampler", "module", "optimizer"):
            check(nodes[group], group, required=True)
        for group in ("miner", "distance", "scheduler", "callbacks", "logger"):
            check(nodes.get(group), group)
        if not getattr(_class_of(config["loss"], "loss"), "stands_alone", True):
            name = config["choices"]["loss"]
            raise PairingError(
                f"loss={name} only pulls, so alone it collapses the embeddings. Add it to another loss: "
                f"loss=sum loss@loss.terms.second={name}"
            )
        head = build(config["head"], "head") if _is_a(LinearHead, config["head"], "head") else None
        evaluator = _evaluator(config["evaluator"], own_distance=config.get("distance") not in (None, {}))
        backbone = _backbone(config.get("backbone"))
        return cls(
            config, run, data, reader, backbone, head, optimizer, factory, trainer, arguments, evaluator
        )


def _backbone(node: Any) -> Backbone | None:
    if isinstance(node, nn.Module):
        return OwnBackbone(name=type(node).__name__, make=lambda: node)
    if not node or _is_a(Backbone, node, "backbone"):
        return build(node, "backbone") or None
    if not isinstance(node, dict):
        raise InputError(f"A backbone is a config's name or a torch.nn.Module, not {node!r:.80}.")
    # Our options may stand beside the network's own arguments. Where both have one, it is the network's.
    its_own = signature_of(locate(node, "backbone"))[0]
    options = {
        key: node[key] for key in OPTIONS if key in node and (key == "pretrained" or key not in its_own)
    }
    network = {key: value for key, value in node.items() if key not in options or key in its_own}
    check(network, "backbone")
    make = partial(build, network, "backbone")
    return build({"_target_": OwnBackbone, **options}, "backbone", name=node["_target_"], make=make)


def _evaluator(node: Any, own_distance: bool) -> Evaluator:
    evaluator = build(node, "evaluator")
    if evaluator.metric == "precomputed":
        raise InputError(
            "A run scores embeddings, so its evaluator.metric cannot be precomputed. Use distance=."
        )
    if own_distance and ({evaluator.route, *evaluator.extras} & {"faiss", "gpu", "nmi", "knn", "forest"}):
        raise InputError(
            "A distance of your own needs evaluator=auto, and no nmi, knn or forest in its extras."
        )
    return evaluator


def _class_of(node: Any, where: str) -> Any:
    return locate(node, where) if isinstance(node, dict) else type(node)


def _is_a(kind: type, node: Any, where: str) -> bool:
    return isinstance(found := _class_of(node, where), type) and issubclass(found, kind)
