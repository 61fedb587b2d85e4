"""Distillation from a moving average of the model: python examples/ema_teacher.py [PHOTOS [STEPS]]"""

import sys

from torch.nn.functional import kl_div, normalize
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import metriclab


def neighbours(embeddings, temperature=0.2):
    """Each row's log-probabilities over the batch."""
    unit = normalize(embeddings.float())
    return (unit @ unit.T / temperature).log_softmax(1)


class Distilled(metriclab.MetricModule):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.95))
        self.teacher.requires_grad_(False).eval()

    def training_step(self, batch, batch_idx):
        images, labels = batch
        embeddings, target = self(images), neighbours(self.teacher(images))
        distillation = kl_div(neighbours(embeddings), target, reduction="batchmean", log_target=True)
        self.log("train/distillation", distillation)
        return self.metric_loss(embeddings, labels) + 0.5 * distillation

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.teacher.update_parameters(self.model)


def main(photos=None, steps=100):
    settings = {"trainer.max_steps": int(steps)}
    run = metriclab.train(photos, backbone="mobilenetv3", module=Distilled, overrides=settings)
    scores = run.metrics()
    print(f"Test MAP@R: {scores['baseline']['map@r']:.3f} before, {scores['test']['map@r']:.3f} after")
    return run


if __name__ == "__main__":
    main(*sys.argv[1:])
