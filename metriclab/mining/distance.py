"""A custom distance, in place of the one on the unit sphere."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from metriclab.errors import InputError

# From B × D anchors and M × D references to B × M values. Smaller is nearer, unless it has a true
# `is_inverted`, as the similarities of pytorch-metric-learning do.
Distance = Callable[[Tensor, Tensor], Tensor]


def compare(distance: Distance, embeddings: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """The similarities and distances of `embeddings` to themselves, followed by `memory`."""
    anchors = embeddings.view_as(embeddings)  # marks where the distance's autograd graph begins
    references = torch.cat([anchors, memory])
    values, shape = distance(anchors, references), (len(anchors), len(references))
    if not isinstance(values, Tensor) or values.shape != shape:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"The distance must return a tensor of shape {shape}, anchors × references, not {found}."
        )
    _zero_infinite_gradients(values, anchors)
    values = values.to(anchors.dtype).clone()
    if getattr(distance, "is_inverted", False):
        return values, 1 - values
    values.fill_diagonal_(0)  # where rounding can put a negative number under a root
    return 1 - values * values.abs() / 2, values


def _zero_infinite_gradients(values: Tensor, anchors: Tensor) -> None:
    """Give each elementwise step from `anchors` to `values` a slope of 0 where it has an infinite one.

    A root or an arcosh has one at distance 0. Masking `values` is too late, since 0 · ∞ is NaN, and
    cleaning the anchors' gradient would lose what all their other pairs add to it.
    """
    seen, waiting = {anchors.grad_fn}, [values.grad_fn]
    while waiting:
        node = waiting.pop()
        # A parameter's node has no next functions. It outlives the step, so it must get no hook.
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(_zero_non_finite)
            waiting += [earlier for earlier, _ in node.next_functions]


def _zero_non_finite(gradients: tuple[Any, ...], incoming: tuple[Any, ...]) -> tuple[Any, ...]:
    shapes = [gradient.shape for gradient in incoming if gradient is not None]
    return tuple(g.nan_to_num(0, 0, 0) if g is not None and g.shape in shapes else g for g in gradients)
