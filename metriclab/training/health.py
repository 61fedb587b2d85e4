"""Stops a run that has gone wrong, and says why."""

import math

import torch
from torch import Tensor, nn

from metriclab.errors import RunError

PATIENCE = 5  # batches in a row; one unlucky batch is no reason to stop
LEAST_SPREAD = 1e-4  # of a batch's unit embeddings around their mean


class Health:
    def __init__(self, max_steps: int, needs_pairs: bool) -> None:
        self.patience, self.needs_pairs = min(PATIENCE, max_steps), needs_pairs
        self.unread: list[Tensor] = []  # these stay on their device between looks, which saves a sync a step
        self.collapsed = self.pairless = 0

    @torch.no_grad()
    def note(self, loss: Tensor, embeddings: Tensor) -> None:
        self.unread.append(
            torch.stack([loss.float(), (embeddings - embeddings.mean(0)).square().sum(1).mean()])
        )

    def look(self, step: int) -> None:
        """Judge the steps since the last look, which end with `step`."""
        noted = torch.stack(self.unread).tolist() if self.unread else []
        self.unread.clear()
        for at, (loss, variance) in enumerate(noted, step - len(noted) + 1):
            if not math.isfinite(loss + variance):
                raise _not_finite("embeddings" if math.isfinite(loss) else "loss", at)
            self.collapsed = self.collapsed + 1 if variance < LEAST_SPREAD**2 else 0
            if self.collapsed >= self.patience:
                raise _collapse(at - self.collapsed + 1)

    def require_pairs(self, step: int, usable_anchors: float) -> None:
        self.pairless = self.pairless + 1 if self.needs_pairs and not usable_anchors else 0
        if self.pairless >= self.patience:
            raise RunError(
                f"Up to step {step}, no image in a batch has had both a positive and a negative, so there is "
                "nothing to learn from. Classes need two or more images; or use loss=normalized_softmax."
            )

    def vouch(self, step: int, module: nn.Module) -> None:
        """Check a state before it is scored or saved: the last update may be what broke it."""
        self.look(step)
        values = [*module.parameters(), *module.buffers()]
        if not torch.stack([value.isfinite().all() for value in values]).all():
            raise _not_finite("weights", step)


def require_sound(embeddings: Tensor, step: int) -> Tensor:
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
        "high a rate, or miner=hardest: lower optimizer.lr or change the miner, in a new run_dir."
    )


def _not_finite(what: str, step: int) -> RunError:
    return RunError(
        f"The {what} became NaN or infinite at step {step}. The likely cause is too high a rate: lower "
        "optimizer.lr or set trainer.precision=32, in a new run_dir."
    )
