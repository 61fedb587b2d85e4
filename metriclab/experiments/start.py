"""Where training starts: at an earlier run's weights, or with the head fitted to the backbone."""

from pathlib import Path

from torch import Tensor

from metriclab.console import say
from metriclab.errors import InputError
from metriclab.experiments.scoring import Scorer
from metriclab.models.embedder import Embedder, Head
from metriclab.models.heads import LinearHead
from metriclab.runs.model import load_model


def inherit(model: Embedder, run: Path) -> bool:
    """Give `model` the weights of a finished run. True if that run's head fits as well as its backbone."""
    old = load_model(run)
    head_fits = old.head.projection is not None and (old.head.width, old.head.dim) == (
        model.head.width,
        model.head.dim,
    )
    if old.encoder and model.encoder:
        try:
            model.encoder.network.load_state_dict(old.encoder.network.state_dict())
        except RuntimeError:
            spec = old.encoder.spec
            raise InputError(
                f"init_from: {run} has the backbone {spec.name} at {spec.preprocessing.size} px, which does "
                "not fit this run's. Set backbone= and data.image_size= to match."
            ) from None
    elif (
        old.encoder
        or model.encoder
        or old.head.width != model.head.width
        or (old.head.projection and not head_fits)
    ):
        raise InputError(f"init_from: the model in {run} has other inputs or outputs than this run's.")
    if head_fits:
        model.head.load_state_dict(old.head.state_dict())
    return head_fits


def fit_head(head: Head, kind: LinearHead, features: Tensor, labels: Tensor, scorer: Scorer) -> None:
    """Start `head` as `kind` prescribes. Where that leaves a choice, validation makes it."""

    def on_validation(start: tuple[str, dict[str, Tensor]]) -> float:
        head.load_state_dict(start[1])
        return (scorer.validation_of(head) or {})["map@r"]

    starts = scorer.rank.first_does(lambda: list(kind.starts(head, features, labels)))
    setting, state = starts[0]
    if len(starts) > 1 and scorer.splits.val is not None:
        setting, state = max(starts, key=on_validation)
        say(f"Chosen on validation: {setting}.")
    head.load_state_dict(state)
