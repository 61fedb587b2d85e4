"""The Lightning data module: class-balanced batches of any data set."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from metriclab.data.samples import factorize
from metriclab.errors import InputError
from metriclab.models.datasets import Items, Labelled, groups_of, labels_of
from metriclab.range_checks import require_count
from metriclab.samplers.class_balanced import ClassBalancedSampler
from metriclab.training.distributed import Rank
from metriclab.training.loader import BatchStream, ForkSafeLoader, Sampler, worker_options


class MetricDataModule(LightningDataModule):
    """A Lightning data module with class-balanced training batches, and held-out data to score.

    A batch, its augmentation and the step's dropout depend only on the seed and the step. So workers never
    change a result, and `ckpt_path` resumes exactly. An epoch is as many batches as the training set fills.

    Args:
        train: A map-style data set of `(input, label)`. An input is a tensor, or a tuple or dictionary of
            tensors. Labels are numbers or text. They come from its `targets` or `labels`, or else from
            reading it once, and training sees them as 0 to C − 1.
        val: A data set of the same form, in which each input searches all the others. Inputs with the same
            entry in its optional `groups` never match each other, and with `cameras` it is scored by the
            re-identification protocol. Defaults to None.
        test: Likewise. It is also what `Trainer.predict` embeds. Defaults to None.
        batch_size: The inputs in a training batch over all devices, at least 2. It must be a multiple of the
            number of devices. Defaults to 64.
        per_class: The inputs of each class in a batch. Defaults to 4.
        num_workers: The loading processes for each device. Defaults to 0.
        sampler: Called as `sampler(labels, batch_size, per_class, seed)`, it gives a function from a batch's
            number to its rows. See `metriclab.samplers`. Defaults to `ClassBalancedSampler`.
        seed: Defaults to that of `seed_everything`, or else 0.
        eval_batch_size: The batch size of validation and test, on each device. Defaults to `batch_size`.

    Attributes:
        classes: The C training labels, in the order of their numbers. C is a proxy loss's `num_classes`.

    Raises:
        InputError: If a setting is out of range, or `train` is empty or does not give one label for each
            input.

    Examples:
        >>> import torch
        >>> from metriclab import MetricDataModule
        >>> train = [(torch.zeros(8), name) for name in ["wren", "gull", "tern"] * 4]
        >>> data = MetricDataModule(train, batch_size=4, per_class=2)
        >>> data.classes.tolist()
        ['gull', 'tern', 'wren']
        >>> inputs, labels = next(iter(data.train_dataloader()))
        >>> inputs.shape, len(labels.unique())
        (torch.Size([4, 8]), 2)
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
        self.classes, self.labels = factorize(labels_of(train))
        self.stream = self._new_stream()
        self._held_out: dict[str, Labelled] = {}

    def setup(self, stage: str | None = None) -> None:
        """Prepare a fit: shard the batches over the devices, and connect the sampler to the model.

        Args:
            stage: Lightning's stage. Only "fit" needs any work. Defaults to None.

        Raises:
            InputError: If `batch_size` is not a multiple of the number of devices.
        """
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
        """Return an iterable of `(inputs, class numbers)` batches, whose every iteration is a new epoch."""
        return self.stream

    def val_dataloader(self) -> Any:
        """Return a loader of the validation set in order, or an empty list if there is none."""
        return [] if self.val is None else self._in_order("val")

    def test_dataloader(self) -> DataLoader:
        """Return a loader of the test set in order.

        Raises:
            InputError: If there is no test set.
        """
        if self.test is None:
            raise InputError("There is nothing to test. Give MetricDataModule a test set.")
        return self._in_order("test")

    def predict_dataloader(self) -> DataLoader:
        """Return the same loader as `test_dataloader`."""
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the batches, the batches chosen ahead and the sampler's state."""
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from what `state_dict` returned. A Trainer that is not fitting ignores it."""
        if self.trainer is None or self.trainer.state.fn == "fit":  # scoring may well be on other data
            self.stream.load_state_dict(state_dict)

    def teardown(self, stage: str | None = None) -> None:
        """Stop the training workers."""
        self.stream.close()

    def on_exception(self, exception: BaseException) -> None:
        """Stop the training workers when the Trainer fails."""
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
        # Other inputs are in memory or are decoded in threads. Workers would start anew for each validation.
        workers = self.num_workers * isinstance(self._held_out[part].inputs, Items)
        options = worker_options(workers, device, batch_size=self.eval_batch_size)
        return ForkSafeLoader(self._held_out[part], collate_fn=Labelled.collate, **options)

    def _numbered(self, dataset: Dataset) -> Labelled:
        """A class of the training set keeps its number, and the others follow."""
        if isinstance(dataset, Labelled):
            return dataset
        labels = labels_of(dataset)
        numbers = {label: number for number, label in enumerate(self.classes.tolist())}
        numbered = Labelled(Items(dataset), labels, groups_of(dataset), groups_of(dataset, "cameras"))
        numbered.labels = np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])
        numbered.classes = np.array(list(numbers))
        return numbered


def batches_per_epoch(rows: int, batch_size: int, accumulated: int = 1) -> int:
    """As many as the rows fill, in whole steps of `accumulated` batches."""
    return max(1, rows // (batch_size * accumulated)) * accumulated
