"""Keeps the backbone as it is for the first epochs."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from metriclab.errors import InputError
from metriclab.range_checks import require_count


class FreezeBackbone(Callback):
    """For the first `epochs`, only the head and the loss's weights learn. BatchNorm's statistics may still.

    The backbone's gradients are dropped, so the optimizer neither moves nor decays its weights. Changing
    `requires_grad` instead would leave many devices waiting for gradients, and be lost on resuming.

    Args:
        epochs: How long the backbone stays frozen.
        steps_per_epoch: Of the optimizer.
    """

    def __init__(self, epochs: int, steps_per_epoch: int) -> None:
        self.steps = require_count("callbacks.freeze_backbone.epochs", epochs, 0) * steps_per_epoch

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        if trainer.global_step < self.steps and module.model.encoder is not None:
            module.model.encoder.zero_grad(set_to_none=True)
            if all(weight.grad is None for weight in module.parameters()):
                raise InputError(
                    "Nothing learns while the backbone is frozen, since the head and the loss have no "
                    "weights that train. Set callbacks.freeze_backbone.epochs=0."
                )
