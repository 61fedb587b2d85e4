"""What earlier releases stored or did, brought up to today's formats."""

import re
import tempfile
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from metriclab.data.duplicates import component_ids, first_occurrences, hashes
from metriclab.data.holdout import HoldOut, Trained, fold_bounds, group_names
from metriclab.data.samples import Samples, factorize
from metriclab.paths import enclosing_sweep
from metriclab.runs.config import Config, flatten, hyperparameters

# What runs of format 1 did, and new runs no longer do by default. A job added to their sweep does the same.
AS_FORMAT_1 = {"keep_start": True, "data.revision": 1}
_ADDED = {"data.detect_catch_all": True, "data.set_aside": [], "trainer.accumulate_grad_batches": 1}
_ADDED |= {"module._target_": "metriclab.MetricModule", "scheduler.total_steps": "auto"}
_ADDED_FOR_IMAGES = {"backbone.drop_tokens": 0.0, "backbone.blend": 0.0, "data.cache_tokens": False}
_ADDED_FOR_IMAGES |= {"backbone.freeze_mlp": False}
_NULL = ("chunk_size", "time_limit", "trainer.max_epochs", "trainer.gradient_clip_val")
_NULL_FOR_IMAGES = ("data.train_images", "data.train_size", "data.transform")


def migrated_settings(old: dict[str, Any]) -> dict[str, Any]:
    """Settings by dotted name, of a run or of a tuning study, as they are written today."""
    if "optimizer.schedule" not in old:
        return old
    new = {name: old[name] for name in old if name not in ("trainer._target_", "optimizer.schedule")}
    optimizer = old["optimizer._target_"]
    new["optimizer._target_"] = optimizer.replace("metriclab.training.optimizers", "torch.optim")
    new["scheduler._target_"] = f"metriclab.training.schedules.{old['optimizer.schedule']}"
    new["scheduler.warmup"] = old["optimizer.warmup"]
    new["sampler._target_"] = "metriclab.samplers.ClassBalancedSampler"
    if "miner.in_batch._target_" in old:  # the miner chose the batches
        gone = re.compile(r"miner\.(_target_|in_batch\.|signature_loss\.(num|embedding)_)")
        new = {name: value for name, value in new.items() if not gone.match(name)}
        own = [name for name in new if name.startswith("miner.") and ".search" not in name]
        new |= {name.replace("miner", "sampler", 1): copy(new[name]) for name in own}
        new["sampler._target_"] = "metriclab.samplers.StochasticClassSampler"
    added = _ADDED | dict.fromkeys(_NULL)
    if "data.cache_features" in old:
        added |= _ADDED_FOR_IMAGES | dict.fromkeys(_NULL_FOR_IMAGES)
    return new | {name: copy(value) for name, value in added.items() if name not in new}


def migrated_config(stored: Config) -> Config:
    """A run's config, as it is written today."""
    old = flatten(stored)
    settings = migrated_settings(old)
    if settings is old:
        return stored
    settings |= AS_FORMAT_1 if "data.cache_features" in old else {"keep_start": True}
    config: Config = {}
    for name, value in settings.items():
        node = config
        for key in name.split(".")[:-1]:
            node = node.setdefault(key, {})
        node[name.rpartition(".")[2]] = value
    sampler = "stochastic_class" if "sampler.lag" in settings else "class_balanced"
    choices = {"sampler": sampler, "scheduler": old["optimizer.schedule"], "module": "default"}
    if old.get("choices.evaluator") == "faiss":
        choices["evaluator"] = "auto"
    config["choices"] = config.get("choices", {}) | choices | dict.fromkeys(("distance", "callbacks"), "none")
    return config


def migrated_terms(old: dict[str, str], today: dict[str, str]) -> dict[str, str]:
    """What a tuning study must keep the same. What it could not record is taken from `today`'s terms."""
    if (new := migrated_settings(old)) is old:
        return old
    repeats = ["sampler."] if "sampler.lag" in new else []  # of the miner's settings
    unrecorded = (*AS_FORMAT_1, "code.", *repeats)
    kept = hyperparameters({name: value for name, value in new.items() if value != "{}"})
    return kept | {name: value for name, value in today.items() if name.startswith(unrecorded)}


def with_stored_reading(config: Config, record: dict[str, Any]) -> Config:
    """Format 1 took each folder for a class, even where its name recurs. Only a given depth still does."""
    if record["format"] == 1 and config["data"].get("label_depth", 0) is None:
        return config | {"data": config["data"] | {"label_depth": 99}}
    return config


def migrated_checkpoint(
    old: dict[str, Any], batches_per_epoch: int, scheduler: Callable[..., Any] | None, baseline_fits: bool
) -> dict[str, Any]:
    """A checkpoint as Lightning's. Without `baseline_fits`, the baseline is no longer a model to keep."""
    if old["format"] > 1:
        return old
    groups = old["optimizer"]["param_groups"]
    new = _empty_checkpoint(old["step"], batches_per_epoch, [group["peak_lr"] for group in groups], scheduler)
    for group, scheduled in zip(groups, new["optimizer_states"][0]["param_groups"], strict=True):
        group |= {name: scheduled[name] for name in ("lr", "initial_lr") if name in scheduled}
    best = old["best"] if old["best"]["weights"] or baseline_fits else {}
    if old["precision"]:
        new["MixedPrecision"] = old["precision"]
    return new | {
        "state_dict": {re.sub(r"^network\.", "model.", name): v for name, v in old["state_dict"].items()},
        "optimizer_states": [old["optimizer"]],
        "callbacks": {"BestWeights": best, "Curves": {"rows": old["curves"]}},
        "MetricDataModule": old["batches"] | {"position": old["step"]},
    }


def _empty_checkpoint(
    steps: int, batches_per_epoch: int, learning_rates: list[float], scheduler: Callable[..., Any] | None
) -> dict[str, Any]:
    """Lightning's counters, and the scheduler's state, after `steps` steps of a module that does nothing."""
    import torch
    from pytorch_lightning import LightningModule, Trainer
    from pytorch_lightning.plugins.environments import LightningEnvironment

    class Empty(LightningModule):
        def training_step(self, batch: Any) -> None:
            pass

        def configure_optimizers(self) -> Any:
            optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in learning_rates])
            return [optimizer], [{"scheduler": scheduler(optimizer), "interval": "step"}] if scheduler else []

        def on_train_batch_end(self, *_: Any) -> None:
            if self.global_step == steps:
                self.trainer.save_checkpoint(path)

    with tempfile.TemporaryDirectory() as folder:
        path, plugins = Path(folder, "empty.ckpt"), [LightningEnvironment()]
        trainer = Trainer(accelerator="cpu", devices=1, max_steps=steps, barebones=True, plugins=plugins)  # type: ignore[arg-type]
        trainer.fit(Empty(), range(batches_per_epoch))
        return torch.load(path, weights_only=True)


def migrated_metrics(metrics: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """The `metrics` of a run that took no account of what the `init_from` of its `config` had trained on."""
    if config.get("init_from"):
        return metrics | {"baseline_is": "inherited", "test_classes_seen": bool(metrics.get("test"))}
    return metrics | {"baseline_is": "untrained"}


def keeps_format1_split(run: Path) -> bool:
    """Whether `run`, or any run of the sweep or study that it lies in, began without a `split.json`."""
    sweep = enclosing_sweep(run)
    configs = sweep.rglob("config.yaml") if sweep else run.glob("config.yaml")
    return any(c.with_name("run.json").is_file() and not c.with_name("split.json").is_file() for c in configs)


class Format1HoldOut(HoldOut):
    """The rule of the runs that store no split: a seeded shuffle, blind to near copies and catch-alls."""

    def __init__(
        self, samples: Samples, seed: int, catch_all: Sequence[str] = (), trained: Trained | None = None
    ) -> None:
        super().__init__(replace(samples, originals=np.arange(len(samples)), cameras=None), seed, (), trained)
        if (groups := group_names(samples)) is not None:
            self.groups = factorize(groups)[1]

    def classes_of(self, pool: np.ndarray, name: str, fraction: float, fold: int, later: float) -> np.ndarray:
        order = np.random.default_rng(self.seed).permutation(len(self.names))
        classes = order[np.isin(order, self.scorable_classes(pool))]
        start, stop = fold_bounds(np.array(len(classes)), fraction, fold)
        return pool & np.isin(self.classes, classes[start:stop]) & (stop <= len(classes))

    def units(self) -> np.ndarray:
        samples = self.samples
        if samples.vectors is not None:
            contents = hashes(row.tobytes() for row in samples.vectors)
        else:
            contents = samples.paths if samples.digests is None else samples.digests
        links = np.array([self.groups, self.groups[first_occurrences(contents)]])
        return component_ids(len(samples), links)[self.groups]

    def image_draws(self, name: str, rows: np.ndarray) -> np.ndarray:
        return np.random.default_rng([self.seed, len(rows)]).random(len(rows))
