"""The adapter for third-party losses: pytorch-metric-learning's, or any plain module or function."""

from collections.abc import Callable

from torch import Tensor

from metriclab.errors import InputError
from metriclab.losses.base import Loss, Score
from metriclab.mining import AllMiner, Batch, Miner
from metriclab.mining.adapters import MinerAdapter, distance_option, name_of, parameters_of
from metriclab.mining.geometry import full_precision


class LossAdapter(Loss):
    """Calls `module(embeddings, labels)` in full precision, with autocast off.

    The module sees only the batch, never a cross-batch memory. It gets the miner if it has an argument
    named `miner`, and an adapted miner's indices if it has `indices_tuple`. Otherwise it chooses its own
    pairs, and only the miner that keeps all is accepted.
    """

    def __init__(self, module: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module = module
        self.takes_miner = "miner" in parameters_of(module)
        self.takes_indices = "indices_tuple" in parameters_of(module)

    def can_use(self, miner: Miner | None) -> bool:
        """Tell whether the module has an argument for `miner`, or for its indices."""
        return self.takes_miner or (self.takes_indices and isinstance(miner, MinerAdapter))

    def score(self, batch: Batch, miner: Miner | None = None) -> Score:
        """Call the module on the batch's embeddings and labels, and check that it gives one number."""
        name, options = name_of(self.module), distance_option(self.module, batch)
        if self.takes_miner:
            options["miner"] = miner
        elif self.takes_indices and isinstance(miner, MinerAdapter):
            options["indices_tuple"] = miner.indices(batch)
        elif not (miner is None or isinstance(miner, AllMiner)):
            way_out = "use one of pytorch-metric-learning's" if self.takes_indices else "derive from PairLoss"
            raise InputError(f"{name} cannot use a miner of this kind. Leave the miner out, or {way_out}.")
        with full_precision(batch.embeddings.device):
            total = self.module(batch.embeddings, batch.labels, **options)
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise InputError(f"{name} must return a tensor that holds one number. Reduce it, as with mean().")
        return Score(total.reshape(()))


def as_loss(module: Callable[..., Tensor]) -> Loss:
    """Wrap any function of `(embeddings, labels)`, such as a pytorch-metric-learning loss, as a `Loss`.

    It then runs in float32 or float64 with autocast off, and sees only the batch, never a cross-batch memory.
    It is handed the miner if it has an argument named `miner`, and the indices of a pytorch-metric-learning
    miner if it has one named `indices_tuple`. `MetricModule` and `metriclab.train` do this wrapping
    themselves.

    Args:
        module: A module or function from B × D embeddings and B labels to a tensor that holds one number.

    Returns:
        `module` itself if it is a `Loss`, or else a `Loss` that calls it.

    Raises:
        InputError: If `module` is a class, or cannot be called.

    Examples:
        >>> import torch
        >>> from metriclab.losses import as_loss
        >>> loss = as_loss(lambda embeddings, labels: embeddings.square().mean())
        >>> loss(torch.ones(4, 8, dtype=torch.bfloat16), torch.arange(4))
        tensor(1.)
    """
    if not callable(module) or isinstance(module, type):
        raise InputError(f"A loss must be a function or an instance of a torch.nn.Module, not {module!r}.")
    return module if isinstance(module, Loss) else LossAdapter(module)
