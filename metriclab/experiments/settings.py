"""A config as typed settings. Making them checks every name, before any data is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from pytorch_lightning import Trainer
from torch import nn

from metriclab.errors import InputError, unknown
from metriclab.evaluation import Evaluator
from metriclab.experiments.components import add_import_paths, build, check, locate, signature_of, take
from metriclab.experiments.config import PairingError
from metriclab.experiments.sections import DataSettings, OptimizerSettings, RunSettings, TrainerSettings
from metriclab.models.backbone import Backbone
from metriclab.models.custom import OPTIONS, CustomBackbone
from metriclab.models.heads import LinearHead
from metriclab.runs.config import Config, key_of

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"  # stands in for `auto` until a plan has chosen
_SET_ELSEWHERE = {  # arguments of Lightning's Trainer, and what does their job in a run
    "logger": "logger=NAME",
    "callbacks": "callbacks=NAME",
    "overfit_batches": "data.train_images",
    "limit_test_batches": "data.test_fraction or score_test=false",
}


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
        add_import_paths(config["config_dir"])
        run, _ = take(RunSettings, config, "")
        data, reader = take(DataSettings, config["data"], "data")
        if data.transform and "augmentation" not in config["data"]:  # not photos of ours, so the reader's own
            data, reader = replace(data, transform=None), reader | {"transform": config["data"]["transform"]}
        trainer, arguments = _trainer(config["trainer"])
        if run.batch_size % trainer.processes:
            raise InputError(f"{trainer.processes} devices cannot share batch_size={run.batch_size} evenly.")
        optimizer, factory = _optimizer(config)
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
        parts = backbone, head, optimizer, factory
        return cls(config, run, data, reader, *parts, trainer, arguments, evaluator)


def _trainer(node: Config) -> tuple[TrainerSettings, Config]:
    trainer, arguments = take(TrainerSettings, node, "trainer")
    known = {*signature_of(Trainer)[0], *vars(trainer)}
    for name in arguments:
        if name in _SET_ELSEWHERE:
            raise InputError(f"In a run, set {_SET_ELSEWHERE[name]} in place of trainer.{name}.")
        if name not in known:
            raise unknown("setting", f"trainer.{name}", [f"trainer.{key}" for key in known])
    return trainer, arguments


def _optimizer(config: Config) -> tuple[OptimizerSettings, Any]:
    node, scheduler = config["optimizer"], config.get("scheduler")
    if callable(node):
        return OptimizerSettings(), node
    if not isinstance(node, dict):
        raise InputError("Give what makes the optimizer, such as functools.partial(torch.optim.SGD, lr=0.1).")
    settings, node = take(OptimizerSettings, node, "optimizer")
    is_used = isinstance(scheduler, dict) and settings.warmup in scheduler.values()
    if settings.warmup and not is_used and "optimizer.warmup" in map(key_of, config["overrides"]):
        raise InputError(
            "This scheduler does not use optimizer.warmup. Leave it out, or use scheduler=constant."
        )
    return settings, node


def _backbone(node: Any) -> Backbone | None:
    if isinstance(node, nn.Module):
        node = {"network": node}
    if isinstance(node, dict) and isinstance(node.get("network"), nn.Module):  # an object, with our options
        options = dict(node)
        body = options.pop("network")
        return _own_backbone(type(body).__name__, lambda: body, options)
    if not node or _is_a(Backbone, node, "backbone"):
        node = node | {"name": DEFAULT_BACKBONE} if node and node.get("name") == "auto" else node
        return build(node, "backbone") or None
    if not isinstance(node, dict):
        raise InputError(f"A backbone is a config's name or a torch.nn.Module, not {node!r:.80}.")
    # Our options may stand beside the network's own arguments. Where both have one, it is the network's.
    its_own = signature_of(locate(node, "backbone"))[0]
    ours = (key for key in OPTIONS if key == "pretrained" or key not in its_own)
    options = {key: node[key] for key in ours if key in node}
    network = {key: value for key, value in node.items() if key not in options or key in its_own}
    check(network, "backbone")
    return _own_backbone(node["_target_"], partial(build, network, "backbone"), options)


def _own_backbone(name: str, make: Callable[[], nn.Module], options: Config) -> Backbone:
    return build({"_target_": CustomBackbone, **options}, "backbone", name=name, make=make)


def _evaluator(node: Any, own_distance: bool) -> Evaluator:
    evaluator = build(node, "evaluator")
    if evaluator.metric == "precomputed":
        raise InputError("A run's evaluator.metric cannot be precomputed. Use distance=.")
    if own_distance and ({evaluator.route, *evaluator.extras} & {"faiss", "gpu", "nmi", "knn", "forest"}):
        raise InputError("A distance of your own needs evaluator=auto, without nmi, knn or forest.")
    return evaluator


def _class_of(node: Any, where: str) -> Any:
    return locate(node, where) if isinstance(node, dict) else type(node)


def _is_a(kind: type, node: Any, where: str) -> bool:
    return isinstance(found := _class_of(node, where), type) and issubclass(found, kind)
