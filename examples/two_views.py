"""Two augmented views of each image, in one batch: python examples/two_views.py PHOTOS [STEPS]"""

import sys
from functools import partial

import timm
import torch
from pytorch_lightning import Trainer, seed_everything
from torch.utils.data import Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from metriclab import MetricDataModule, MetricModule
from metriclab.losses import SupConLoss

NORMALIZE = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
AUGMENT = T.Compose([T.RandomResizedCrop(96, (0.5, 1)), T.RandomHorizontalFlip(), *NORMALIZE])


def two_views(image):
    return AUGMENT(image), AUGMENT(image)


class TwoViews(MetricModule):
    def training_step(self, batch, batch_idx):
        views, labels = batch
        return self.metric_loss(self(torch.cat(views)), labels.repeat(len(views)))


def main(photos, steps=100):
    seed_everything(0)
    train = ImageFolder(photos, two_views)
    test = ImageFolder(photos, T.Compose([T.Resize((96, 96)), *NORMALIZE]))
    unseen = torch.tensor(train.targets) % 4 == 0  # a quarter of the classes
    train, test = Subset(train, torch.where(~unseen)[0]), Subset(test, torch.where(unseen)[0])
    data = MetricDataModule(train, test=test, batch_size=32, per_class=2)

    model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True, num_classes=0)
    model.eval()  # so that BatchNorm keeps its pretrained statistics
    module = TwoViews(model, SupConLoss(), optimizer=partial(torch.optim.AdamW, lr=5e-5))
    trainer = Trainer(max_steps=int(steps))
    (before,) = trainer.test(module, data, verbose=False)
    trainer.fit(module, data)
    (after,) = trainer.test(module, data, verbose=False)
    print(f"Test MAP@R: {before['test/map@r']:.3f} before, {after['test/map@r']:.3f} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
