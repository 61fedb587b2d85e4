"""A config as typed objects. Making one checks every name, before any data is read."""

import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from metriclab.console import progress_bar
from metriclab.data.batches import ClassBalancedBatches
from metriclab.data.catch_all import set_aside
from metriclab.data.check import Check, check_samples
from metriclab.errors import InputError
from metriclab.evaluation import Evaluator
from metriclab.experiments.components import build, check, locate, take
from metriclab.experiments.config import PairingError
from metriclab.experiments.dashboards import Dashboard
from metriclab.experiments.dataset import DataSettings
from metriclab.losses import WeightedSum, as_loss
from metriclab.mining import CrossBatchMemory
from metriclab.models.backbone import Backbone
from metriclab.models.heads import LinearHead
from metriclab.runs.config import Config
from metriclab.training.loader import ClassBalancedSampler
from metriclab.training.module import Method
from metriclab.training.optimizers import AdamW
from metriclab.training.settings import TrainerSettings

# A miner that chooses whole batches has these beside its sampler's own settings.
_BATCH_MINER_PARTS = ("in_batch", "signature_loss", "signature_weight")


@dataclass(frozen=True)
class RunSettings:
    seed: int
    batch_size: int
    per_class: int
    memory: int
    score_test: bool
    init_from: str | None

    def __post_init__(self) -> None:
        for name, least in {"seed": 0, "batch_size": 2, "per_class": 1, "memory": 0}.items():
            if not least <= getattr(self, name) < 2**32:
                raise InputError(f"{name} must be from {least} to 2³² − 1, not {getattr(self, name)}.")


class Recipe:
    def __init__(self, config: Config) -> None:
        # Where the user's own classes may lie. They go last, so as to shadow nothing.
        sys.path.extend(
            path for path in (config.get("config_dir"), str(Path.cwd())) if path and path not in sys.path
        )
        self.config = config
        self.run: RunSettings = take(RunSettings, config, "")[0]
        self.data: DataSettings
        self.data, self._reader = take(DataSettings, config["data"], "data")
        self.backbone: Backbone | None = build(config.get("backbone"), "backbone") or None
        self.head: LinearHead = build(config["head"], "head")
        self.optimizer: AdamW = build(config["optimizer"], "optimizer")
        self.trainer: TrainerSettings = build(config["trainer"], "trainer")
        self.evaluator: Evaluator = build(config["evaluator"], "evaluator")
        self.dashboard: Dashboard | None = build(config.get("logger"), "logger") or None
        check(self._reader, "data")
        check(config["loss"], "loss")
        if "_target_" not in config["loss"]:
            raise InputError("The loss's file needs a _target_: the dotted name of its class.")
        if not getattr(locate(config["loss"]["_target_"], "loss"), "stands_alone", True):
            name = config["choices"]["loss"]
            raise PairingError(
                f"loss={name} only pulls, so alone it collapses the embeddings. Add it to another loss: "
                f"loss=sum loss@loss.terms.second={name}"
            )
        check(config.get("miner"), "miner", apart=_BATCH_MINER_PARTS)
        if self.run.batch_size % self.trainer.processes:
            raise InputError(
                f"{self.trainer.processes} devices cannot share batch_size={self.run.batch_size} evenly."
            )

    @cached_property
    def checked(self) -> tuple[Check, int | None]:
        """The checked samples, and the image size that they were checked for."""
        samples = set_aside(build(self._reader, "data"), self.data.set_aside)
        if samples.vectors is None and self.backbone is None:
            raise InputError("Images need a backbone: backbone=none is only for data=vectors.")
        if samples.vectors is not None and (self.backbone or self.head.pooling != "native"):
            raise InputError("data=vectors trains a head alone, so it takes no backbone and no pooling.")
        if samples.vectors is not None and len(zeros := np.flatnonzero(~samples.vectors.any(1))):
            raise InputError(
                f"Row {zeros[0]} of the embeddings is all zeros ({len(zeros):,} such rows), and so has no "
                "direction. Remove those rows, or compute them again."
            )
        size = self.data.size_for(samples, self.backbone) if self.backbone else None
        with progress_bar("Checking images") as progress:
            return check_samples(samples, self.data.skip_broken, size, progress), size

    def method(self, labels: np.ndarray, dim: int) -> Method:
        """The loss, miner and sampler for training labels 0..C-1 and embeddings of `dim` dimensions."""
        run, node = self.run, self.config.get("miner") or {}
        shape = {"num_classes": int(labels.max()) + 1, "embedding_dim": dim, "embedding_size": dim}
        loss = as_loss(build(self.config["loss"], "loss", shape))
        memory = CrossBatchMemory(run.memory, dim) if run.memory else None
        if memory and not loss.takes_miner:
            raise PairingError("A cross-batch memory serves pair and triplet losses only. Set memory=0.")

        if loss.takes_miner and np.bincount(labels).max() < 2:
            raise InputError(
                "No training class has two images, so no anchor could have both a positive and a negative. "
                "Add images, or use loss=normalized_softmax."
            )

        if "in_batch" in node:
            miner = build(node["in_batch"], "miner.in_batch") if loss.takes_miner else None
            if loss.proxies is None:
                terms = {
                    "main": loss,
                    "signature": build(node["signature_loss"], "miner.signature_loss", shape),
                }
                loss = WeightedSum(terms, {"signature": node["signature_weight"]})
            own = {key: value for key, value in node.items() if key not in _BATCH_MINER_PARTS}
            sampler = build(
                own, "miner", labels=labels, batch_size=run.batch_size, seed=run.seed, signatures=loss.proxies
            )
            return Method(sampler, loss, miner, memory)

        miner = build(node, "miner") or None
        if miner and not loss.takes_miner:
            raise PairingError("This loss takes no pairs or triplets from a miner. Leave the miner out.")
        if miner and not memory and not 2 <= run.per_class < run.batch_size:
            raise InputError(
                f"A pair or triplet loss needs per_class from 2 to below batch_size, not {run.per_class}."
            )
        batches = ClassBalancedBatches(labels, run.batch_size, run.per_class, run.seed)
        return Method(ClassBalancedSampler(batches), loss, miner, memory)
