"""What a user of the library would bring: data sets, a network and a Trainer."""

import inspect
import random

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from metriclab import MetricDataModule, MetricModule, losses

CLASSES, DIM = 12, 8
LOSSES = [
    name for name in losses.__all__ if name.endswith("Loss") and name not in ("Loss", "PairLoss", "ClassLoss")
]


def points(classes=CLASSES, each=8, seed=0):
    """Classes that differ in 4 dimensions, hidden by noise in 8 more."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(classes).repeat_interleave(each)
    centres = torch.randn(classes, 4, generator=generator)[labels]
    noise = torch.randn(len(labels), 12, generator=generator)
    return TensorDataset(torch.cat([centres + 0.1 * noise[:, :4], 1.5 * noise[:, 4:]], 1), labels)


class Jittered(Dataset):
    """Lists no labels, and draws from all three global generators."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        inputs, label = self.dataset[row]
        return inputs + 0.1 * (torch.randn(12) + random.random() + np.random.rand()), int(label)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 32), *middle, nn.Tanh(), nn.Linear(32, DIM))


def loss_named(name):
    torch.manual_seed(1)
    kind = getattr(losses, name)
    return kind(CLASSES, DIM) if "num_classes" in inspect.signature(kind).parameters else kind()


def module_of(*middle, loss="MultiSimilarityLoss", kind=MetricModule, **options):
    return kind(network(*middle), loss_named(loss) if isinstance(loss, str) else loss, **options)


def data_of(**options):
    """An epoch is 6 batches."""
    parts = {"train": points(), "val": points(seed=1), "test": points(seed=2), "batch_size": 16}
    return MetricDataModule(**parts | options)


def trainer_of(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"accelerator": "cpu", "enable_checkpointing": bool(callbacks), "max_steps": 8}
    return Trainer(callbacks=list(callbacks), **quiet | usual | options)


def fitted(module, data=None, *callbacks, ckpt_path=None, **options):
    trainer_of(*callbacks, **options).fit(module, data or data_of(), ckpt_path=ckpt_path)
    return module


class Record(Callback):
    """Each step's batch over all devices and its gradients, and each validation's MAP@R by step."""

    def __init__(self):
        self.rows, self.labels, self.gradients, self.scores = [], [], [], {}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rows.append(module.last_batch.rows)
        self.labels.append(module.last_batch.labels)
        self.gradients.append([w.grad.clone() for w in module.parameters() if w.grad is not None])

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.scores[trainer.global_step] = float(trainer.callback_metrics["val/map@r"])


def assert_same(left, right, tolerance=0.0):
    torch.testing.assert_close(left.state_dict(), right.state_dict(), rtol=0, atol=tolerance)
