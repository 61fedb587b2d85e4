"""Stops a run that has gone wrong, and says why."""

import math
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from metriclab.errors import RunError
from metriclab.training.steps import ends_step, is_logged, validates_after

PATIENCE = 5  # batches in a row; one unlucky batch is no reason to stop
MIN_SPREAD = 1e-4  # of a batch's embeddings around their mean


class Health(Callback):
    """Ends a fit of a `MetricModule` with a `RunError` on a NaN, a collapse, or batches without pairs."""

    def __init__(self) -> None:
        # Each step's loss and embeddings stay on the device until a logged step, which saves a sync.
        self.pending: list[tuple[int, Tensor, Tensor]] = []
        self.collapsed = self.pairless = 0

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        stepped, step = ends_step(trainer, batch_idx), trainer.global_step
        if module.last_batch and "loss" in outputs:
            self.pending.append(
                (step + (not stepped), outputs["loss"], module.last_batch.embeddings.detach())
            )
        if not (stepped and is_logged(trainer, step)):
            return
        self.check(trainer, weights=validates_after(trainer, step))
        usable = module.diagnostics.get("train/usable_anchors", 1)
        self.pairless = self.pairless + 1 if module.loss.takes_miner and not usable else 0
        if self.pairless >= _patience(trainer):
            raise RunError(
                f"Up to step {step}, no image in a batch has had both a positive and a negative, so there is "
                "nothing to learn from. Classes need two or more images; or use loss=normalized_softmax."
            )

    def check(self, trainer: Trainer, weights: bool = True) -> bool:
        """Check the steps since the last check and, with `weights`, that the weights are finite.

        Returns False while a collapse is suspected.
        """
        pending, self.pending = self.pending, []
        values = [torch.stack([loss.float(), _variance(rows)]) for _, loss, rows in pending]
        read = torch.stack(values).tolist() if values else []
        for (step, *_), (loss, variance) in zip(pending, read, strict=True):
            if not math.isfinite(loss + variance):
                raise _not_finite("embeddings" if math.isfinite(loss) else "loss", step)
            self.collapsed = self.collapsed + 1 if variance < MIN_SPREAD**2 else 0
            if self.collapsed >= _patience(trainer):
                raise _collapse(step - (self.collapsed - 1) // trainer.accumulate_grad_batches)
        if weights:
            state = [*trainer.lightning_module.parameters(), *trainer.lightning_module.buffers()]
            if not torch.stack([value.isfinite().all() for value in state]).all():
                raise _not_finite("weights", trainer.global_step)
        return not self.collapsed


def _variance(rows: Tensor) -> Tensor:
    return (rows - rows.mean(0)).square().sum() / len(rows)


def _patience(trainer: Trainer) -> int:
    return min(PATIENCE, trainer.max_steps) if trainer.max_steps > 0 else PATIENCE


def require_healthy(embeddings: Tensor, step: int) -> Tensor:
    """Check what the model of `step` gives for a part of the data."""
    if not (embeddings.isfinite().all() and embeddings.any(1).all()):  # normalising an overflow gives zeros
        raise _not_finite("embeddings", step)
    if _all_equal(embeddings):
        raise _collapse(step)
    return embeddings


def require_usable_start(features: Tensor) -> Tensor:
    """Check what the untrained model gives for a part of the data."""
    if not features.isfinite().all():
        raise RunError(
            "At step 0, before any training, the backbone gives NaN or infinity. Check backbone.weights and "
            "init_from, or try trainer.precision=32."
        )
    if _all_equal(features):
        raise RunError(
            "At step 0, before any training, the embeddings are collapsed: all samples get the same one. "
            "Check backbone.weights and init_from, and that the samples differ."
        )
    return features


def _all_equal(rows: Tensor) -> bool:
    return len(rows) > 1 and bool((rows == rows[0]).all())


def _collapse(step: int) -> RunError:
    return RunError(
        f"The embeddings had collapsed at step {step}: all images get the same one. The likely cause is too "
        "high a learning rate, or miner=hardest: lower optimizer.lr or change the miner, and start anew."
    )


def _not_finite(what: str, step: int) -> RunError:
    return RunError(
        f"The {what} became NaN or infinite at step {step}. The likely cause is too high a learning rate: "
        "lower optimizer.lr or set trainer.precision=32, and start anew."
    )
