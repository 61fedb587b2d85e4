"""Keeps the backbone as it is for the first epochs."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from metriclab.errors import InputError
from metriclab.range_checks import require_count


class FreezeBackbone(Callback):
    """A callback that keeps the backbone frozen for the first epochs, while the head and the loss warm up.

    It is for the models that `metriclab train` builds, where it is `callbacks=freeze_backbone`. The
    backbone's gradients are computed and dropped, so the optimizer neither moves nor decays its weights.
    BatchNorm's statistics may still change. Changing `requires_grad` instead would leave several devices
    waiting for gradients, and be lost on resuming.

    Args:
        epochs: How many epochs the backbone stays frozen, at least 0.
        steps_per_epoch: The optimizer's steps in an epoch. In a config, `auto` fills it in.

    Raises:
        InputError: If `epochs` is out of range or, in training, if nothing but the backbone could learn.
    """

    def __init__(self, epochs: int, steps_per_epoch: int) -> None:
        self.steps = require_count("callbacks.freeze_backbone.epochs", epochs, 0) * steps_per_epoch

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        """Drop the backbone's gradients while it is frozen."""
        if trainer.global_step < self.steps and module.model.encoder is not None:
            module.model.encoder.zero_grad(set_to_none=True)
            if all(weight.grad is None for weight in module.parameters()):
                raise InputError(
                    "Nothing learns while the backbone is frozen, since the head and the loss have no "
                    "weights that train. Set callbacks.freeze_backbone.epochs=0."
                )
