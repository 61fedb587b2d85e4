"""The Lightning module: embed, mine, loss."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from metriclab.errors import InputError
from metriclab.evaluation import Evaluator
from metriclab.losses import as_loss
from metriclab.mining import Batch, CrossBatchMemory, as_miner
from metriclab.mining.distance import Distance
from metriclab.mining.geometry import at_least_float32
from metriclab.range_checks import require_count, require_positive
from metriclab.training.distributed import Rank
from metriclab.training.evaluation_loop import HeldOutEmbeddings
from metriclab.training.gradient_cache import embed_in_chunks
from metriclab.training.loader import BatchStream
from metriclab.training.steps import ends_step, is_logged

ADAMW = partial(torch.optim.AdamW, lr=1e-3)


class MetricModule(LightningModule):
    """A Lightning module that trains a model with a metric-learning loss, on any number of devices.

    A batch is `(inputs, labels)`. It logs `train/loss` with the loss's parts and the batch's diagnostics, and
    exact retrieval scores such as `val/recall@1`, `val/map@r` and `test/map@r`. For a custom step, override
    `training_step` and call `metric_loss`. Lightning's `on_...` hooks need no `super()`, but a custom
    `validation_step` or `test_step` calls it to keep the scores.

    Args:
        model: Any module from a batch of N inputs to N × D embeddings.
        loss: One of `metriclab.losses`, or any module or function that takes `(embeddings, labels)`.
        miner: One of `metriclab.mining`, or of pytorch-metric-learning. Defaults to None, with which all
            pairs count.
        optimizer: A function from the trainable weights of the model and the loss to an optimizer. Defaults
            to AdamW with a learning rate of 0.001.
        scheduler: A function from the optimizer to a learning-rate scheduler, which advances with every
            optimizer step. `ReduceLROnPlateau` follows validation MAP@R instead. Defaults to None.
        loss_lr: The learning rate of the loss's weights, such as proxies. Defaults to the optimizer's.
        distance: A function from B × D and M × D embeddings to B × M distances, for mining, the loss and the
            scores. Defaults to the Euclidean distance between the embeddings at unit length.
        memory: The size of the cross-batch memory, which is how many embeddings of earlier batches each batch
            is also compared with. Defaults to 0.
        chunk_size: For gradient caching, embed this many inputs at a time, and again for the backward pass.
            BatchNorm must be frozen. Defaults to None, for the whole batch at once.
        evaluator: How validation and test are scored. Defaults to `Evaluator()`.

    Attributes:
        last_batch: The latest step's `Batch`, over all devices.
        diagnostics: What the latest logged step gave the loggers beside `train/loss`.
        scores: All the scores of the latest validation or test, unrounded.

    Raises:
        InputError: If an argument is of the wrong kind, such as an optimizer in place of a function that
            makes one, or if `memory` comes with a loss that cannot use it.

    Examples:
        >>> import torch
        >>> from pytorch_lightning import Trainer
        >>> from torch.utils.data import TensorDataset
        >>> from metriclab import MetricDataModule, MetricModule
        >>> from metriclab.losses import MultiSimilarityLoss
        >>> labels = torch.arange(32) // 4
        >>> inputs = torch.eye(8)[labels]
        >>> train, val = TensorDataset(inputs[:16], labels[:16]), TensorDataset(inputs[16:], labels[16:])
        >>> module = MetricModule(torch.nn.Linear(8, 16), MultiSimilarityLoss())
        >>> quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer = Trainer(max_steps=2, accelerator="cpu", enable_checkpointing=False, **quiet)
        >>> trainer.fit(module, MetricDataModule(train, val, batch_size=8))
        >>> module.scores["recall@1"]
        1.0
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        miner: Callable[..., Any] | None = None,
        optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] = ADAMW,
        scheduler: Callable[[Optimizer], Any] | None = None,
        *,
        loss_lr: float | None = None,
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
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be an instance of torch.nn.Module, not {model!r:.60}.")
        self.model, self.loss, self.miner = model, as_loss(loss), as_miner(miner)
        self.make_optimizer, self.make_scheduler, self.distance = optimizer, scheduler, distance
        self.loss_lr = None if loss_lr is None else require_positive("loss_lr", loss_lr)
        self.memory = CrossBatchMemory(memory) if memory else None
        if self.memory and not self.loss.takes_miner:
            raise InputError("A cross-batch memory serves pair and triplet losses only. Set memory=0.")
        self.chunk_size = None if chunk_size is None else require_count("chunk_size", chunk_size)
        self.evaluator = evaluator or Evaluator()
        self.last_batch: Batch | None = None
        self.diagnostics: dict[str, Any] = {}
        self.scores: dict[str, Any] = {}
        self.held_out = HeldOutEmbeddings()
        self._plateau: ReduceLROnPlateau | None = None
        self.register_load_state_dict_pre_hook(_drop_signatures)

    def forward(self, inputs: Any) -> Tensor:
        """Embed a batch, in chunks if `chunk_size` is set and gradients are on.

        Args:
            inputs: N inputs, as the model takes them.

        Returns:
            The model's N × D embeddings.

        Raises:
            InputError: If it embeds in chunks and a BatchNorm is not frozen.
        """
        if self.dtype != torch.float32 and isinstance(inputs, Tensor) and inputs.is_floating_point():
            inputs = inputs.to(self.dtype)  # Lightning casts its own batches, but not those of a sampler
        if not (self.chunk_size and torch.is_grad_enabled()):
            return self.model(inputs)
        require_frozen_batch_norm(self.model)
        return embed_in_chunks(self.model, inputs, self.chunk_size)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Embed a batch and compute its loss. Override it for a custom step.

        Args:
            batch: This device's `(inputs, class numbers)`.
            batch_idx: The batch's index in the epoch.

        Returns:
            The scalar to minimise, which is logged as `train/loss`.
        """
        inputs, labels = batch
        return self.metric_loss(self(inputs), labels)

    def metric_loss(self, embeddings: Tensor, labels: Tensor, rows: Tensor | None = None) -> Tensor:
        """Gather the embeddings of all devices, mine them, and compute and log the loss.

        It also feeds the cross-batch memory and the sampler. Outside training it only computes this device's
        loss.

        Args:
            embeddings: This device's B × D embeddings.
            labels: Their B class numbers.
            rows: Their B indices in the training set. Defaults to `self.rows`, repeated if there are several
                views of the batch one after another.

        Returns:
            The scalar to minimise.

        Raises:
            InputError: If the embeddings or the labels are not tensors of those shapes.
        """
        if not (isinstance(labels, Tensor) and isinstance(embeddings, Tensor)):
            raise InputError(
                f"A step needs tensors of embeddings and class numbers, not a {type(embeddings).__name__} "
                f"and a {type(labels).__name__}. MetricDataModule numbers text labels."
            )
        if not self.trainer.training:  # held-out rows must reach neither the memory nor the sampler
            return self.loss.score(Batch(embeddings, labels, distance=self.distance), self.miner).total
        if rows is None and (local := self.rows) is not None and len(labels) % len(local) == 0:
            rows = local.repeat(len(labels) // len(local))
        self.last_batch = batch = self._global_batch(embeddings, labels, rows)
        if stream := self._stream:
            stream.observe(batch.rows, batch.embeddings)
        score = self.loss.score(batch, self.miner)
        if is_logged(self.trainer, self.global_step + 1):
            lr = self.trainer.optimizers[0].param_groups[0]["lr"]
            values = score.parts | batch.diagnostics() | {"lr": lr}
            self.diagnostics = {f"train/{name}": value for name, value in values.items()}
            if self.trainer.loggers:  # logging one value costs a tenth of a small model's step
                self.log_dict(self.diagnostics)
        if not getattr(self.trainer.model, "find_unused_parameters", True):  # DDP waits for every gradient
            return score.total + sum(weight.flatten()[:0].sum() for weight in self._trainable())
        return score.total

    @property
    def rows(self) -> Tensor | None:
        """The training set's rows in this device's present batch, if a `MetricDataModule` gave it."""
        return stream.rows if (stream := self._stream) else None

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Embed a batch of `(inputs, labels)`, to be scored with all others when the loop ends."""
        inputs, labels = batch
        _add_hooks(self.trainer)
        self.held_out.add(self(inputs), labels)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Embed a batch of `(inputs, labels)`, to be scored with all others when the loop ends."""
        MetricModule.validation_step(self, batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Return the N × D embeddings of a batch of inputs, or of `(inputs, labels)`."""
        return self(batch[0] if isinstance(batch, tuple | list) else batch)

    def configure_callbacks(self) -> list[Callback]:
        """Add the callback that logs the loss and computes the scores. It returns no others."""
        _add_hooks(self.trainer)
        return []

    def configure_optimizers(self) -> Any:
        """Make the optimizer and its scheduler.

        Returns:
            The optimizer or, with a scheduler, Lightning's dictionary of both.

        Raises:
            InputError: If no weight of the model or the loss is trainable.
        """
        weights: list[Any] = self._trainable()
        if not weights:
            raise InputError("Nothing can learn: no weight of the model or the loss has requires_grad set.")
        if self.loss_lr:
            of_loss = set(self.loss.parameters())
            weights = [
                {"params": [weight for weight in weights if weight not in of_loss]},
                {"params": [weight for weight in weights if weight in of_loss], "lr": self.loss_lr},
            ]
        optimizer = self.make_optimizer(weights)
        if self.make_scheduler is None:
            return optimizer
        scheduler = self.make_scheduler(optimizer)
        schedule = {"scheduler": scheduler, "interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):  # Lightning saves it, but `_Hooks` steps it
            self._plateau = scheduler
            schedule |= {"monitor": "val/map@r", "frequency": sys.maxsize}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    @property
    def _stream(self) -> BatchStream | None:
        loader = self.trainer.train_dataloader
        return loader if isinstance(loader, BatchStream) else None

    def _trainable(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def _global_batch(self, embeddings: Tensor, labels: Tensor, rows: Tensor | None) -> Batch:
        rows = None if rows is None else rows.to(self.device, non_blocking=self.on_gpu)
        if self.trainer.world_size > 1:
            embeddings, labels = self._gathered(at_least_float32(embeddings)), self._gathered(labels)
            rows = None if rows is None else self._gathered(rows)
        if self.memory is None:
            return Batch(embeddings, labels, rows=rows, step=self.global_step, distance=self.distance)
        if rows is None:  # nothing tells which inputs are the same, so all count as new
            rows = self.memory.seen + torch.arange(len(labels), device=self.device)
        return self.memory(embeddings, labels, rows, step=self.global_step, distance=self.distance)

    def _gathered(self, local: Tensor) -> Tensor:
        return self.all_gather(local, sync_grads=local.requires_grad).flatten(0, 1)  # type: ignore[union-attr]

    def _log_scores(self, part: str, evaluate: Callable[..., dict[str, Any]], loader: Any) -> None:
        self.scores = self.held_out.score(self.trainer, loader, evaluate, self.distance)
        values = {f"{part}/{name}": value for name, value in self.scores.items() if isinstance(value, float)}
        self.log_dict(values, sync_dist=True, reduce_fx="max")  # every rank has the same


class _Hooks(Callback):
    """What the module does between steps. It is a callback so that a subclass's hooks cannot replace it."""

    is_first_batch = True

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.is_first_batch = True
        if stream := module._stream:
            stream.join(Rank.of(trainer), module)
        if module._plateau and not (trainer.enable_validation and trainer.val_dataloaders != []):
            raise InputError("ReduceLROnPlateau follows val/map@r, so it needs validation data.")

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        # Lightning validates when it is asked to stop, but not when it reaches `max_steps` inside an epoch.
        if trainer.global_step + 1 == trainer.max_steps and ends_step(trainer, batch_idx):
            trainer.should_stop = True

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        watched = trainer.is_last_batch or self.is_first_batch or trainer.progress_bar_callback
        self.is_first_batch = False
        if outputs and "loss" in outputs and (watched or is_logged(trainer, trainer.global_step)):
            module.log("train/loss", outputs["loss"] * trainer.accumulate_grad_batches, prog_bar=True)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        module.last_batch = None  # its graph would keep the module from being copied

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module._log_scores("val", module.evaluator.retrieval, trainer.val_dataloaders)
        if (plateau := module._plateau) and module.scores and trainer.state.fn == "fit":
            plateau.step(module.scores["map@r"] if plateau.mode == "max" else 1 - module.scores["map@r"])

    def on_test_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module._log_scores("test", module.evaluator, trainer.test_dataloaders)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        module.held_out = HeldOutEmbeddings()
        self.teardown(trainer, module, "")

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        if stream := module._stream:
            stream.close()


def _add_hooks(trainer: Any) -> None:
    """Put them before the other callbacks, which then see the step's loss and the validation's scores."""
    if not any(isinstance(callback, _Hooks) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, _Hooks())


def _drop_signatures(module: MetricModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A sampler may have added a term to the loss, which a module that only embeds does without."""
    main, added = f"{prefix}loss.terms.main.", f"{prefix}loss.terms.signature."
    if any(key.startswith(added) for key in state) and "signature" not in getattr(module.loss, "terms", ()):
        for key in [key for key in state if key.startswith(added)]:
            del state[key]
        for key in [key for key in state if key.startswith(main)]:
            state[f"{prefix}loss.{key.removeprefix(main)}"] = state.pop(key)


def require_frozen_batch_norm(model: nn.Module) -> None:
    """Refuse a model with a BatchNorm that uses batch statistics, which gradient caching would change."""
    norms = (part for part in model.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm))
    if any(norm.training or not norm.track_running_stats for norm in norms):
        raise InputError(
            "chunk_size cannot go with BatchNorm that learns, which would see only a chunk, and twice. "
            "Put those layers in evaluation mode (backbone.freeze_batch_norm=true), or leave chunk_size out."
        )
