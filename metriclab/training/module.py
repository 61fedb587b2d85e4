"""The Lightning module: embed, mine, loss."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.checkpoint import checkpoint

from metriclab.errors import InputError
from metriclab.evaluation import Evaluator
from metriclab.losses import Score, as_loss
from metriclab.mining import Batch, CrossBatchMemory, as_miner
from metriclab.mining.distance import Distance
from metriclab.ranges import require_count
from metriclab.training.datamodule import MetricDataModule
from metriclab.training.held_out import HeldOutEmbeddings
from metriclab.training.loader import BatchStream
from metriclab.training.steps import ValidateLastStep, is_logged

ADAMW = partial(torch.optim.AdamW, lr=1e-3)


class MetricModule(LightningModule):
    """Trains `model` with a metric-learning loss, in any Trainer and on any number of devices.

    A batch is `(inputs, labels)`. It logs `train/loss` with the loss's parts and the batch's diagnostics, and
    exact retrieval scores such as `val/recall@1`, `val/map@r` and `test/map@r`. For a step of your own,
    override `training_step` and call `metric_loss`.

    Args:
        model: Any module from a batch of inputs to N × D embeddings.
        loss: One of `metriclab.losses`, or any module or function that takes `(embeddings, labels)`.
        miner: One of `metriclab.mining`, or of pytorch-metric-learning. Without one, all pairs count.
        optimizer: Makes the optimizer from the trainable weights of the model and the loss.
        scheduler: Makes a learning-rate scheduler from the optimizer. It advances with every step;
            `ReduceLROnPlateau` follows validation MAP@R.
        distance: Takes B × D and M × D embeddings to B × M distances, for mining, the loss and the scores.
            The default is the distance between the embeddings at unit length.
        memory: How many embeddings of earlier batches each batch is also compared with.
        chunk_size: Embed so many inputs at a time, and again for the backward pass (gradient caching).
        evaluator: How validation and test are scored.

    Attributes:
        last_batch: The latest step's `Batch`, over all devices.
        scores: All the scores of the latest validation or test, unrounded.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        miner: Callable[..., Any] | None = None,
        optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] = ADAMW,
        scheduler: Callable[[Optimizer], Any] | None = None,
        *,
        distance: Distance | None = None,
        memory: int = 0,
        chunk_size: int | None = None,
        evaluator: Evaluator | None = None,
    ) -> None:
        super().__init__()
        for name, factory in {"optimizer": optimizer, "scheduler": scheduler}.items():
            if factory is not None and not callable(factory):
                kind = type(factory).__name__
                raise InputError(f"{name} must make the {name}: pass functools.partial({kind}, ...).")
        self.model, self.loss, self.miner = model, as_loss(loss), as_miner(miner)
        self.make_optimizer, self.make_scheduler, self.distance = optimizer, scheduler, distance
        self.memory = CrossBatchMemory(memory) if memory else None
        if self.memory and not self.loss.takes_miner:
            raise InputError("A cross-batch memory serves pair and triplet losses only. Set memory=0.")
        self.chunk_size = None if chunk_size is None else require_count("chunk_size", chunk_size)
        self.evaluator = evaluator or Evaluator()
        self.last_batch: Batch | None = None
        self.scores: dict[str, Any] = {}
        self._held_out = HeldOutEmbeddings()

    def forward(self, inputs: Any) -> Tensor:
        """The model's embeddings of `inputs`."""
        if not (self.chunk_size and self.training and torch.is_grad_enabled()):
            return self.model(inputs)
        require_fixed_batch_norm(self.model)
        chunks = inputs.split(self.chunk_size)
        return torch.cat([checkpoint(self.model, chunk, use_reentrant=False) for chunk in chunks])

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = batch
        return self.metric_loss(self(inputs), labels)

    def metric_loss(self, embeddings: Tensor, labels: Tensor, rows: Tensor | None = None) -> Tensor:
        """Mine the batch of all devices, log, and return its loss.

        Args:
            embeddings: This device's B × D embeddings.
            labels: Their B class numbers.
            rows: Their rows in the training set. The default is `self.rows`, repeated if there are several
                views of the batch one after another.
        """
        if rows is None and (own := self.rows) is not None and len(labels) % len(own) == 0:
            rows = own.repeat(len(labels) // len(own))
        self.last_batch = batch = self._global_batch(embeddings, labels, rows)
        if self._stream:
            self._stream.observe(batch.rows, batch.embeddings)
        score = self.loss.score(batch, self.miner)
        self._log_step(batch, score)
        if not getattr(self.trainer.model, "find_unused_parameters", True):  # DDP waits for every gradient
            return score.total + sum(weight.flatten()[:0].sum() for weight in self._trainable())
        return score.total

    @property
    def rows(self) -> Tensor | None:
        """The training set's rows in this device's present batch, if a `MetricDataModule` gave it."""
        return self._stream.rows if self._stream else None

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        inputs, labels = batch
        self._held_out.add(self(inputs), labels)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch[0] if isinstance(batch, tuple | list) else batch)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val", self.evaluator.retrieval, self.trainer.val_dataloaders)
        for config in self.trainer.lr_scheduler_configs if self.scores else ():
            if isinstance(plateau := config.scheduler, ReduceLROnPlateau):
                plateau.step(self.scores["map@r"] if plateau.mode == "max" else 1 - self.scores["map@r"])

    def on_test_epoch_end(self) -> None:
        self._log_scores("test", self.evaluator, self.trainer.test_dataloaders)

    def configure_callbacks(self) -> list[Callback]:
        return [ValidateLastStep()]

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self._trainable())
        if self.make_scheduler is None:
            return optimizer
        schedule = {"scheduler": self.make_scheduler(optimizer), "interval": "step", "monitor": "train/loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):  # Lightning cannot time that one by validations
            scheduler.step()

    @property
    def _stream(self) -> BatchStream | None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        return data.stream if isinstance(data, MetricDataModule) else None

    def _trainable(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def _global_batch(self, embeddings: Tensor, labels: Tensor, rows: Tensor | None) -> Batch:
        if not (isinstance(labels, Tensor) and isinstance(embeddings, Tensor)):
            raise InputError("A step needs a tensor of N × D embeddings and one of N class numbers.")
        rows = None if rows is None else rows.to(self.device, non_blocking=self.on_gpu)
        if self.trainer.world_size > 1:
            embeddings, labels, rows = (
                part if part is None else self.all_gather(part, sync_grads=part.requires_grad).flatten(0, 1)  # type: ignore[union-attr]
                for part in (embeddings.float(), labels, rows)
            )
        if self.memory is None:
            return Batch(embeddings, labels, rows=rows, step=self.global_step, distance=self.distance)
        if rows is None:  # nothing tells which inputs are the same, so all count as new
            rows = self.memory.seen + torch.arange(len(labels), device=self.device)
        return self.memory(embeddings, labels, rows, step=self.global_step, distance=self.distance)

    def _log_step(self, batch: Batch, score: Score) -> None:
        logged = is_logged(self.trainer, self.global_step + 1)
        if logged or self.trainer.progress_bar_callback or "train/loss" not in self.trainer.callback_metrics:
            self.log("train/loss", score.total, prog_bar=True)
        if logged:
            values = (
                score.parts | batch.diagnostics() | {"lr": self.trainer.optimizers[0].param_groups[0]["lr"]}
            )
            self.log_dict({f"train/{name}": value for name, value in values.items()})

    def _log_scores(self, part: str, evaluate: Callable[..., dict[str, Any]], loader: Any) -> None:
        self.scores = self._held_out.score(self.trainer, loader, evaluate, self.distance)
        values = {f"{part}/{name}": value for name, value in self.scores.items() if isinstance(value, float)}
        self.log_dict(values, sync_dist=True, reduce_fx="max")  # every rank has the same


def require_fixed_batch_norm(model: nn.Module) -> None:
    if any(isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training for part in model.modules()):
        raise InputError(
            "chunk_size cannot go with BatchNorm that learns, which would see only a chunk, and each one twice. "
            "Put those layers in evaluation mode (backbone.freeze_batch_norm=true), or leave chunk_size out."
        )
