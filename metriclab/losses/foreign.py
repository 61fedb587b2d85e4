"""Losses from elsewhere: pytorch-metric-learning's, or a user's plain module."""

import inspect

from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.losses.base import Loss, Score
from metriclab.mining import AllMiner, Batch, Miner
from metriclab.mining.geometry import full_precision


class ForeignLoss(Loss):
    """Calls `module(embeddings, labels)` in full precision, with autocast off.

    The module sees only the batch, never a cross-batch memory. It gets the miner if it has an argument
    named `miner`; otherwise it chooses its own pairs, and only the miner that keeps all is accepted.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.takes_miner = "miner" in inspect.signature(module.forward).parameters

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
        name = type(self.module).__name__
        if not (self.takes_miner or miner is None or isinstance(miner, AllMiner)):
            raise InputError(
                f"{name} takes only embeddings and labels, so it cannot use a miner. "
                "Leave the miner out, or derive the loss from metriclab.losses.PairLoss."
            )
        options = {"miner": miner} if self.takes_miner else {}
        with full_precision(batch.embeddings.device):
            total = self.module(batch.embeddings, batch.labels, **options)
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise InputError(f"{name} must return a tensor that holds one number. Reduce it, as with mean().")
        return Score(total.reshape(()))


def as_loss(module: nn.Module) -> Loss:
    """`module` itself if it is a `Loss`, and otherwise a `Loss` that calls it with embeddings and labels."""
    if not isinstance(module, nn.Module):
        raise InputError(f"A loss must be a torch.nn.Module, and {type(module).__name__} is not one.")
    return module if isinstance(module, Loss) else ForeignLoss(module)
