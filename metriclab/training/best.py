"""Keeps the weights that scored best on validation."""

from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn

Scores = dict[str, Any]


@dataclass(frozen=True)
class Best:
    """A model and its validation scores. With no weights, it is the baseline."""

    step: int
    scores: Scores | None
    weights: dict[str, Tensor] | None
    embeddings: Tensor | None = None  # that were scored


class BestWeights(Callback):
    """Holds a copy of a `MetricModule`'s model at its best validation MAP@R, in `best`.

    Args:
        best: A model to beat, such as the one that training starts from.
    """

    def __init__(self, best: Best | None = None) -> None:
        self.best = best

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        # Here, and not later: a callback that averages weights is about to swap the scored ones out.
        so_far = self.best.scores["map@r"] if self.best and self.best.scores else -1
        if module.scores and module.scores["map@r"] > so_far:
            embeddings = module.held_out.scored
            self.best = Best(trainer.global_step, module.scores, weights_of(module.model), embeddings)

    def state_dict(self) -> dict[str, Any]:
        return vars(self.best) if self.best else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = Best(**state_dict)


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    return {name: value.detach().to("cpu", copy=True) for name, value in network.state_dict().items()}
