"""Caffe 1.0's seven losses, with its input order and option names.

N is the size of the first axis. Inputs in 16 bits are widened to float32.
"""

import math
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from metriclab.errors import InputError
from metriclab.losses.base import require_classes
from metriclab.mining.geometry import at_least_float32
from metriclab.range_checks import require_choice, require_within

Normalization = Literal["FULL", "VALID", "BATCH_SIZE", "NONE"]
Norm = Literal["L1", "L2"]

SMALLEST_PROBABILITY = 1e-20


def multinomial_logistic_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Σ −log max(p_y, 1e-20) / N, for N × C probabilities and N labels."""
    probabilities = _flattened(probabilities)
    labels, _ = _class_indices(probabilities, labels)
    return -_floor(probabilities.gather(1, labels[:, None]), SMALLEST_PROBABILITY).log().mean()


def softmax_loss(
    logits: Tensor, labels: Tensor, ignore_label: int | None = None, normalization: Normalization = "VALID"
) -> Tensor:
    """Σ −log softmax(logits)_y, for N × C × … logits and N × … labels."""
    labels, valid = _class_indices(logits, labels, ignore_label)
    return _normalize(
        F.cross_entropy(at_least_float32(logits), labels, reduction="none"), valid, normalization
    )


def infogain_loss(
    logits: Tensor,
    labels: Tensor,
    H: Tensor,
    ignore_label: int | None = None,
    normalization: Normalization = "VALID",
) -> Tensor:
    """Σ −Σ_k H[y,k] · log max(softmax(logits)_k, 1e-20), for N × C × … logits and a C × C matrix H."""
    labels, valid = _class_indices(logits, labels, ignore_label)
    classes = logits.shape[1]
    gains = _require_shape("H", torch.as_tensor(H, device=logits.device), (classes, classes))[labels]
    return _normalize(infogain_cost(logits, gains), valid, normalization)


def sigmoid_cross_entropy_loss(
    logits: Tensor,
    targets: Tensor,
    ignore_label: int | None = None,
    normalization: Normalization = "BATCH_SIZE",
) -> Tensor:
    """Σ max(x, 0) − x·t + log(1 + exp(−|x|)), for logits x and as many targets t from 0 to 1."""
    logits = at_least_float32(logits)
    targets = _require_shape("targets", targets, logits.shape).to(logits.dtype)
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    # Caffe casts a target to an integer before it compares it with the label to ignore.
    return _normalize(losses, None if ignore_label is None else targets.long() != ignore_label, normalization)


def hinge_loss(scores: Tensor, labels: Tensor, norm: Norm = "L1") -> Tensor:
    """Σ_k max(0, 1 − s_k · score_k) / N, with s = +1 at the label and −1 elsewhere; L2 squares each term."""
    require_choice("norm", norm, get_args(Norm))
    scores = _flattened(scores)
    labels, _ = _class_indices(scores, labels)
    signs = torch.ones_like(scores).scatter_(1, labels[:, None], -1.0)
    hinges = (scores * signs).add_(1).relu_()
    return (hinges if norm == "L1" else hinges.square()).sum() / len(scores)


def euclidean_loss(a: Tensor, b: Tensor) -> Tensor:
    """Σ ½‖a − b‖² / N."""
    return _difference(a, b).square().sum() / (2 * len(a))


def contrastive_loss(
    a: Tensor, b: Tensor, similar: Tensor, margin: float = 1.0, legacy_version: bool = False
) -> Tensor:
    """Σ ½[y·d² + (1 − y)·max(margin − d, 0)²] / N, with d = ‖a − b‖ and y = 1 for a similar pair.

    `legacy_version` has max(margin − d², 0) as the second term. The gradient is exact, where Caffe
    divides by d + 1e-4.
    """
    distance = torch.linalg.vector_norm(_difference(a, b), dim=1)
    apart = dissimilar_cost(distance, require_within("margin", margin), legacy_version)
    return torch.where(
        _require_shape("similar", similar, distance.shape) != 0, similar_cost(distance), apart
    ).mean()


def infogain_cost(logits: Tensor, gains: Tensor) -> Tensor:
    """The infogain loss at each position, given its row of H along the last axis of `gains`."""
    log_p = _floor(at_least_float32(logits).log_softmax(1), math.log(SMALLEST_PROBABILITY)).movedim(1, -1)
    return -(gains.to(log_p.dtype) * log_p).sum(-1)


def similar_cost(distance: Tensor) -> Tensor:
    """The contrastive loss of similar pairs."""
    return distance * distance / 2


def dissimilar_cost(distance: Tensor, margin: float, legacy_version: bool = False) -> Tensor:
    """The contrastive loss of dissimilar pairs."""
    if legacy_version:
        return (margin - distance.square()).relu_() / 2
    return similar_cost((margin - distance).relu_())


def _flattened(values: Tensor) -> Tensor:
    return at_least_float32(values).reshape(len(values), -1)


def _difference(a: Tensor, b: Tensor) -> Tensor:
    a = _flattened(a)
    return a - _require_shape("b", _flattened(b), a.shape)


def _require_shape(name: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`values` in `shape`, from which they may differ by axes of size 1, as Caffe's blobs do."""
    if [size for size in values.shape if size != 1] != [size for size in shape if size != 1]:
        raise InputError(f"{name} must have the shape {tuple(shape)}, not {tuple(values.shape)}.")
    return values.reshape(shape)


def _class_indices(
    scores: Tensor, labels: Tensor, ignore_label: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """The labels as indices into axis 1 of `scores`, and which are not ignored (None for all)."""
    if scores.ndim < 2:
        raise InputError(f"Scores need a class axis, as in N × C, but have the shape {tuple(scores.shape)}.")
    labels = _require_shape("labels", labels, (len(scores), *scores.shape[2:])).long()
    valid = None if ignore_label is None else labels != ignore_label
    labels = labels if valid is None else labels * valid
    require_classes(labels, scores.shape[1])
    return labels, valid


def _floor(values: Tensor, low: float) -> Tensor:
    """max(values, low), with the gradient passed through as if there were no floor."""
    floored = values.clone()
    floored.detach().clamp_(min=low)
    return floored


def _normalize(losses: Tensor, valid: Tensor | None, normalization: Normalization) -> Tensor:
    divisors: dict[str, Tensor | int] = {
        "FULL": max(losses.numel(), 1),
        "VALID": max(losses.numel(), 1) if valid is None else valid.sum().clamp(min=1),
        "BATCH_SIZE": max(len(losses), 1),
        "NONE": 1,
    }
    require_choice("normalization", normalization, divisors)
    return (losses if valid is None else losses.where(valid, 0.0)).sum() / divisors[normalization]
