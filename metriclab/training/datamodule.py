"""The Lightning data module: class-balanced batches of any data set."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from metriclab.data.samples import encode
from metriclab.errors import InputError
from metriclab.models.datasets import Items, Labelled, groups_of, labels_of
from metriclab.range_checks import require_count
from metriclab.samplers.class_balanced import ClassBalancedSampler
from metriclab.training.distributed import Rank
from metriclab.training.loader import BatchStream, Sampler, worker_options


class MetricDataModule(LightningDataModule):
    """Gives `MetricModule` class-balanced training batches, and held-out data to score.

    A batch, its augmentation and the step's dropout depend only on the seed and the step. So workers never
    change a result, and `ckpt_path` resumes exactly. An epoch is as many batches as the training set fills.

    Args:
        train: A map-style data set of `(input, label)`. Labels are numbers or text. They come from its
            `targets` or `labels`, or else from one pass over it, and training sees them as 0 to C − 1.
        val: Another, in which each input searches all the others. Inputs with the same entry in its optional
            `groups` never match each other.
        test: Likewise. It is also what `predict` embeds.
        batch_size: Over all devices.
        per_class: Inputs of each class in a batch.
        num_workers: Processes that load, for each device.
        sampler: Called as `sampler(labels, batch_size, per_class, seed)`, it gives a function from a step to
            that batch's rows. `metriclab.samplers.StochasticClassSampler` chooses hard batches.
        seed: The default is that of `seed_everything`, or else 0.
        eval_batch_size: For validation and test, on each device. The default is `batch_size`.

    Attributes:
        classes: The training labels, in the order of their numbers.
    """

    def __init__(
        self,
        train: Dataset,
        val: Dataset | None = None,
        test: Dataset | None = None,
        batch_size: int = 64,
        per_class: int = 4,
        num_workers: int = 0,
        *,
        sampler: Callable[[np.ndarray, int, int, int], Sampler] = ClassBalancedSampler,
        seed: int | None = None,
        eval_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.train, self.val, self.test, self.sampler = train, val, test, sampler
        self.batch_size, self.per_class = require_count("batch_size", batch_size, 2), per_class
        self.num_workers = require_count("num_workers", num_workers, 0)
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.eval_batch_size = require_count("eval_batch_size", eval_batch_size or batch_size)
        self.classes, self.labels = encode(labels_of(train))
        self.stream = self._new_stream()
        self._held_out: dict[str, Labelled] = {}

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is None or stage != "fit":
            return
        rank, module = Rank.of(self.trainer), self.trainer.lightning_module
        if self.batch_size % rank.count:
            raise InputError(f"{rank.count} devices cannot share batch_size={self.batch_size} evenly.")
        if self.stream.position and not self.trainer.global_step:  # a new fit starts from the first batch
            self.stream.close()
            self.stream = self._new_stream()
        accumulated = self.trainer.accumulate_grad_batches
        self.stream.length = batches_per_epoch(len(self.labels), self.batch_size, accumulated)
        self.stream.join(rank, module)
        if hasattr(self.stream.sampler, "connect"):
            module.loss = self.stream.connect(module.to(rank.device).loss)

    def train_dataloader(self) -> BatchStream:
        return self.stream

    def val_dataloader(self) -> Any:
        return [] if self.val is None else self._in_order("val")

    def test_dataloader(self) -> DataLoader:
        if self.test is None:
            raise InputError("There is nothing to test. Give MetricDataModule a test set.")
        return self._in_order("test")

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":  # scoring may well be on other data
            self.stream.load_state_dict(state_dict)

    def teardown(self, stage: str | None = None) -> None:
        self.stream.close()

    def on_exception(self, exception: BaseException) -> None:
        self.stream.close()

    def _new_stream(self) -> BatchStream:
        inputs = self.train.inputs if isinstance(self.train, Labelled) else Items(self.train)
        sampler = self.sampler(self.labels, self.batch_size, self.per_class, self.seed)
        length = batches_per_epoch(len(self.labels), self.batch_size)
        return BatchStream(inputs, self.labels, sampler, length, self.seed, self.num_workers)

    def _in_order(self, part: str) -> DataLoader:
        if part not in self._held_out:
            self._held_out[part] = self._numbered(getattr(self, part))
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        options = worker_options(self.num_workers, device, batch_size=self.eval_batch_size)
        return DataLoader(self._held_out[part], collate_fn=Labelled.collate, **options)

    def _numbered(self, dataset: Dataset) -> Labelled:
        """A class of the training set keeps its number, and the others follow."""
        if isinstance(dataset, Labelled):
            return dataset
        labels = labels_of(dataset)
        numbers = {label: number for number, label in enumerate(self.classes.tolist())}
        numbered = Labelled(Items(dataset), labels, groups_of(dataset))
        numbered.labels = np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])
        return numbered


def batches_per_epoch(rows: int, batch_size: int, accumulated: int = 1) -> int:
    """As many as the rows fill, in whole steps of `accumulated` batches."""
    return max(1, rows // (batch_size * accumulated)) * accumulated
