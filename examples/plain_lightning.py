"""Your own Trainer, on a torchvision data set: python examples/plain_lightning.py PHOTOS [STEPS]"""

import sys
from functools import partial

import timm
import torch
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from metriclab import MetricDataModule, MetricModule
from metriclab.losses import MultiSimilarityLoss
from metriclab.mining import MultiSimilarityMiner


def class_subset(photos, fifths, *transforms):
    """Some fifths of the classes, so that the scores are of classes that training never saw."""
    normalize = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    images = ImageFolder(photos, T.Compose([*transforms, *normalize]))
    return Subset(images, [row for row, label in enumerate(images.targets) if label % 5 in fifths])


def main(photos, steps=100):
    seed_everything(0)
    train = class_subset(photos, (0, 1, 2), T.RandomResizedCrop(96, (0.5, 1)), T.RandomHorizontalFlip())
    val, test = (class_subset(photos, (fifth,), T.Resize((96, 96))) for fifth in (3, 4))
    data = MetricDataModule(train, val, test, batch_size=64, per_class=4)

    model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True, num_classes=0)
    model.eval()  # so that BatchNorm keeps its pretrained statistics
    optimizer = partial(torch.optim.AdamW, lr=5e-5)
    module = MetricModule(model, MultiSimilarityLoss(), MultiSimilarityMiner(), optimizer)

    monitor = {"monitor": "val/map@r", "mode": "max"}
    trainer = Trainer(max_steps=int(steps), callbacks=[EarlyStopping(**monitor), ModelCheckpoint(**monitor)])
    (before,) = trainer.test(module, data, verbose=False)
    trainer.fit(module, data)
    (after,) = trainer.test(module, data, ckpt_path="best", verbose=False)
    print(f"Test MAP@R: {before['test/map@r']:.3f} before, {after['test/map@r']:.3f} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
