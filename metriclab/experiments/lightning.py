"""An experiment's Lightning objects: the module, the data module and the Trainer."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelSummary, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from metriclab.errors import InputError
from metriclab.experiments.caching import Cached
from metriclab.experiments.components import build, factory
from metriclab.experiments.experiment import Experiment
from metriclab.experiments.scoring import Scorer
from metriclab.models.batches import batch_size_for
from metriclab.models.datasets import Labelled
from metriclab.models.embedder import Embedder
from metriclab.training.checkpoint import AtomicCheckpoints
from metriclab.training.datamodule import MetricDataModule
from metriclab.training.distributed import PRECISIONS, Rank
from metriclab.training.module import MetricModule

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


def module_for(cached: Cached, scorer: Scorer) -> MetricModule:
    experiment = cached.experiment
    run, config = experiment.settings.run, experiment.resolved.config
    return factory(config["module"], "module")(
        cached.network,
        experiment.loss,
        experiment.miner,
        optimizer_for(experiment, cached.network),
        scheduler_for(experiment),
        distance=scorer.distance,
        memory=run.memory,
        chunk_size=run.chunk_size,
        evaluator=experiment.settings.evaluator,
    )


def datamodule_for(cached: Cached, scorer: Scorer) -> MetricDataModule:
    experiment, parts = cached.experiment, cached.experiment.data.parts
    run, sampler = experiment.settings.run, experiment.resolved.config["sampler"]
    per_class = run.per_class
    if isinstance(sampler, dict):
        sampler = dict(sampler)
        per_class = sampler.pop("per_class", per_class)
    train, val = Labelled(cached.inputs("train"), parts["train"].labels), None
    if "val" in parts:
        val = Labelled(scorer.inputs["val"], parts["val"].labels, parts["val"].groups, parts["val"].cameras)
    return MetricDataModule(
        train,
        val,
        batch_size=run.batch_size,
        per_class=per_class,
        num_workers=experiment.resolved.workers,
        sampler=factory(sampler, "sampler"),
        seed=run.seed,
        eval_batch_size=batch_size_for(train.inputs, cached.rank.device),
    )


def optimizer_for(experiment: Experiment, network: Embedder) -> Callable[[Iterable[nn.Parameter]], Any]:
    """A factory that gives the backbone, the head and the loss's weights a learning rate each."""
    node, resolved = experiment.settings.optimizer_node, experiment.resolved
    if not isinstance(node, dict):
        return node
    # Lightning cannot clip the gradients of a fused optimizer.
    fused = node["_target_"] == "torch.optim.AdamW" and not experiment.settings.trainer.gradient_clip_val
    make = partial(factory(node, "optimizer"), **{"fused": True} if fused else {})

    def create(trainable: Iterable[nn.Parameter]) -> Any:
        if any(isinstance(group, dict) for group in trainable):
            raise InputError("In a run, set optimizer.loss_lr in place of the module's loss_lr.")
        own, trained = dict.fromkeys(network.parameters()), dict.fromkeys(trainable)
        head = set(network.head.parameters())
        groups: dict[tuple[float, float | None], dict[str, Any]] = {}
        for weight in own | trained:
            lr = resolved.head_lr if weight in head else resolved.lr if weight in own else resolved.loss_lr
            decays = weight in own and weight.ndim > 1  # not biases, norms' gains or the loss's weights
            decay = node.get("weight_decay") if decays else 0.0
            options = {"lr": lr} if decay is None else {"lr": lr, "weight_decay": decay}
            group = groups.setdefault((lr, decay), {"params": [], **options})
            if weight in trained:
                group["params"].append(weight)
        return make([group for group in groups.values() if group["params"]])

    return create


def scheduler_for(experiment: Experiment) -> Callable[..., Any] | None:
    node = experiment.resolved.config.get("scheduler")
    return factory(node, "scheduler") if node else None


def trainer_for(
    experiment: Experiment,
    rank: Rank,
    folder: Path,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    io: AtomicCheckpoints | None = None,
) -> Trainer:
    """The user's `trainer` settings go over ours."""
    settings, resolved = experiment.settings.trainer, experiment.resolved
    given = build(experiment.settings.trainer_arguments, "trainer")
    # Under SLURM, Lightning would otherwise expect one task for each device, and requeue on its own.
    environment = TorchElasticEnvironment() if rank.count > 1 else LightningEnvironment()
    arguments: dict[str, Any] = {
        "default_root_dir": folder,
        "accelerator": rank.device.type,
        "devices": settings.devices,
        "num_nodes": settings.num_nodes,
        "precision": PRECISIONS[rank.dtype],
        "max_steps": max(resolved.max_steps, 1),
        "max_epochs": settings.max_epochs or -1,
        "accumulate_grad_batches": settings.accumulate_grad_batches,
        "gradient_clip_val": settings.gradient_clip_val,
        "log_every_n_steps": settings.log_every,
        "limit_val_batches": settings.limit_val_batches if "val" in experiment.data.parts else 0,
        "num_sanity_val_steps": 0,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_model_summary": any(isinstance(callback, ModelSummary) for callback in callbacks),
        "check_val_every_n_epoch": None,
        "val_check_interval": settings.val_time or resolved.val_every * settings.accumulate_grad_batches,
        "limit_train_batches": settings.limit_train_batches,
        "enable_checkpointing": bool(callbacks),
    }
    if rank.count > 1:
        # DDP rearranges its gradients after a process's first step, unless it looks for unused ones. With
        # three terms, gloo's sums depend on that order, and a resumed run would round differently.
        keeps_order = rank.count > 2 and rank.device.type == "cpu"
        arguments["strategy"] = DDPStrategy(find_unused_parameters=keeps_order)
    if profiler := _PROFILERS.get(str(given.get("profiler"))):  # Lightning's note would be silenced
        given["profiler"] = profiler(dirpath=folder, filename="profile")
    plugins = [environment, io or AtomicCheckpoints(), *as_list(given.pop("plugins", None))]
    arguments |= given | {"callbacks": list(callbacks), "logger": list(loggers) or False, "plugins": plugins}
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"Lightning's Trainer refused the trainer settings: {error}") from error


def as_list(node: Any) -> list[Any]:
    """One part, a list of them or a dictionary of named ones, as a list."""
    if isinstance(node, dict) and "_target_" not in node:
        node = list(node.values())
    if isinstance(node, list | tuple):
        return [item for each in node for item in as_list(each)]
    return [] if node is None else [node]


def require_instance(part: Any, kind: type, where: str) -> Any:
    if not isinstance(part, kind):
        raise InputError(
            f"{where} takes Lightning's {kind.__name__} objects, or files that give each a _target_, "
            f"not {part!r:.80}."
        )
    return part


@contextmanager
def quietly() -> Iterator[None]:
    """Lightning's notes are about choices that the run has made, and says itself."""
    logs = {log: log.level for log in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric"))}
    with warnings.catch_warnings():
        for log in logs:
            log.setLevel(logging.ERROR)
            warnings.filterwarnings("ignore", module=log.name)
        try:
            yield
        finally:
            for log, level in logs.items():
                log.setLevel(level)
