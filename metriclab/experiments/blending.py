"""Moving trained weights back towards their start, which trades fit to the training classes for new ones."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from metriclab.console import say
from metriclab.models.embedder import Embedder
from metriclab.training.supervisor import Best, Scores


def blend(
    model: Embedder,
    best: Best,
    start: dict[str, Tensor],
    share: float,
    validate: Callable[[int], Scores] | None,
) -> Best:
    """Move the backbone, which is at `best`, a `share` of the way to `start`, unless validation disagrees."""
    assert model.encoder and best.weights
    for name, weight in model.encoder.named_parameters("encoder"):
        weight.data.lerp_(start[name].to(weight), share)
    if not (validate and best.scores):
        return best
    scores = validate(best.step)
    pays = scores["map@r"] > best.scores["map@r"]
    say(f"The blend has validation MAP@R {100 * scores['map@r']:.1f}, and is {'kept' if pays else 'undone'}.")
    if pays:
        return replace(best, scores=scores)
    model.load_state_dict(best.weights)
    return best
