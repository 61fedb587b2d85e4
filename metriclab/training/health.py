"""Stops a run that has gone wrong, and says why."""

import torch
from torch import Tensor, nn

from metriclab.errors import RunError

PATIENCE = 5  # looks in a row; one unlucky batch is no reason to stop


class Health:
    def __init__(self, needs_pairs: bool) -> None:
        self.needs_pairs = needs_pairs
        self.unread: list[Tensor] = []  # losses stay on their device between looks, which saves a sync a step
        self.collapsed = self.pairless = 0

    def note(self, loss: Tensor) -> None:
        self.unread.append(loss.detach())

    def look(self, step: int, embeddings: Tensor, usable_anchors: float) -> None:
        self._require_finite_losses(step)
        spread = float(embeddings.detach().std(0).norm())
        self.collapsed = self.collapsed + 1 if spread < 1e-4 else 0
        self.pairless = self.pairless + 1 if self.needs_pairs and not usable_anchors else 0
        if self.collapsed >= PATIENCE:
            raise collapse(step)
        if self.pairless >= PATIENCE:
            raise RunError(
                f"Up to step {step}, no image in a batch has had both a positive and a negative, so there is "
                "nothing to learn from. Classes need two or more images; or use loss=normalized_softmax."
            )

    def require_finite(self, step: int, module: nn.Module) -> None:
        """Vouch for a state before it is scored or saved: the last update may be what broke it."""
        self._require_finite_losses(step)
        if not torch.stack([parameter.isfinite().all() for parameter in module.parameters()]).all():
            raise not_finite("weights", step)

    def _require_finite_losses(self, step: int) -> None:
        finite = torch.stack(self.unread).isfinite().tolist() if self.unread else []
        self.unread.clear()
        if not all(finite):
            raise not_finite("loss", step - len(finite) + finite.index(False) + 1)


def not_finite(what: str, step: int) -> RunError:
    return RunError(
        f"The {what} became NaN or infinite at step {step}. The likely cause is too high a rate: lower "
        "optimizer.lr, or try trainer.precision=32. The last good checkpoint is kept."
    )


def collapse(step: int) -> RunError:
    return RunError(
        f"The embeddings have collapsed by step {step}: all images get the same one. Lower optimizer.lr, or "
        "use a gentler miner than miner=hard. The last good checkpoint is kept."
    )
