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

__all__ = [
    "contrastive_loss",
    "euclidean_loss",
    "hinge_loss",
    "infogain_loss",
    "multinomial_logistic_loss",
    "sigmoid_cross_entropy_loss",
    "softmax_loss",
]

Normalization = Literal["FULL", "VALID", "BATCH_SIZE", "NONE"]
Norm = Literal["L1", "L2"]

SMALLEST_PROBABILITY = 1e-20


def multinomial_logistic_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Compute Caffe's MultinomialLogisticLoss, the negative log-likelihood of given probabilities.

        loss = Σ −log max(p_y, 1e-20) / N

    The floor does not cut the gradient. If you have logits, `softmax_loss` is more stable.

    Args:
        probabilities: N × C. Further axes are flattened into the second.
        labels: N class numbers from 0 to C − 1.

    Returns:
        A scalar.

    Raises:
        InputError: If the shapes do not match or, on a CPU, a label is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import caffe
        >>> caffe.multinomial_logistic_loss(torch.tensor([[0.5, 0.5]]), torch.tensor([0]))
        tensor(0.6931)
    """
    probabilities = _flattened(probabilities)
    labels, _ = _class_indices(probabilities, labels)
    return -_floor(probabilities.gather(1, labels[:, None]), SMALLEST_PROBABILITY).log().mean()


def softmax_loss(
    logits: Tensor, labels: Tensor, ignore_label: int | None = None, normalization: Normalization = "VALID"
) -> Tensor:
    """Compute Caffe's SoftmaxWithLoss, the cross-entropy of logits.

        loss = Σ −log softmax(logits)_y, divided as `normalization` says

    Args:
        logits: N × C, or N × C × … for a label at each position.
        labels: N, or N × …, class numbers from 0 to C − 1.
        ignore_label: Positions with this label add nothing. Defaults to None.
        normalization: "FULL" divides by all positions, "VALID" by those not ignored, "BATCH_SIZE" by N, and
            "NONE" by 1. Defaults to "VALID".

    Returns:
        A scalar.

    Raises:
        InputError: If the shapes do not match, `normalization` is unknown or, on a CPU, a label is out of
            range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import caffe
        >>> caffe.softmax_loss(torch.zeros(2, 4), torch.tensor([3, 255]), ignore_label=255)
        tensor(1.3863)
    """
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
    """Compute Caffe's InfogainLoss, a cross-entropy whose targets are rows of a matrix.

        loss = Σ −Σ_k H[y,k] · log max(softmax(logits)_k, 1e-20), divided as `normalization` says

    Args:
        logits: N × C, or N × C × … for a label at each position.
        labels: N, or N × …, class numbers from 0 to C − 1.
        H: C × C. Row y holds the weights for a sample of class y. The identity gives `softmax_loss`.
        ignore_label: Positions with this label add nothing. Defaults to None.
        normalization: "FULL" divides by all positions, "VALID" by those not ignored, "BATCH_SIZE" by N, and
            "NONE" by 1. Defaults to "VALID".

    Returns:
        A scalar.

    Raises:
        InputError: If the shapes do not match, `normalization` is unknown or, on a CPU, a label is out of
            range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import caffe
        >>> caffe.infogain_loss(torch.zeros(2, 4), torch.tensor([0, 3]), torch.eye(4))
        tensor(1.3863)
    """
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
    """Compute Caffe's SigmoidCrossEntropyLoss, a binary cross-entropy for each logit.

        loss = Σ max(x, 0) − x·t + log(1 + exp(−|x|)), divided as `normalization` says

    Args:
        logits: The values x, of shape N × ….
        targets: The values t from 0 to 1, in the same shape.
        ignore_label: Targets that equal this, once cast to integers, add nothing. Defaults to None.
        normalization: "FULL" divides by all positions, "VALID" by those not ignored, "BATCH_SIZE" by N, and
            "NONE" by 1. Defaults to "BATCH_SIZE".

    Returns:
        A scalar.

    Raises:
        InputError: If the shapes do not match, or `normalization` is unknown.

    Examples:
        >>> import torch
        >>> from metriclab.losses import caffe
        >>> caffe.sigmoid_cross_entropy_loss(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
        tensor(1.3863)
    """
    logits = at_least_float32(logits)
    targets = _require_shape("targets", targets, logits.shape).to(logits.dtype)
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    # Caffe casts a target to an integer before it compares it with the label to ignore.
    return _normalize(losses, None if ignore_label is None else targets.long() != ignore_label, normalization)


def hinge_loss(scores: Tensor, labels: Tensor, norm: Norm = "L1") -> Tensor:
    """Compute Caffe's HingeLoss, with each class against all others.

        loss = Σ max(0, 1 − t · score) / N, with t = +1 at the label and −1 elsewhere

    Args:
        scores: N × C. Further axes are flattened into the second.
        labels: N class numbers from 0 to C − 1.
        norm: "L1" for the formula above, or "L2" to square each term. Defaults to "L1".

    Returns:
        A scalar.

    Raises:
        InputError: If the shapes do not match, `norm` is unknown or, on a CPU, a label is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import caffe
        >>> caffe.hinge_loss(torch.tensor([[2.0, -0.5]]), torch.tensor([0]))
        tensor(0.5000)
    """
    require_choice("norm", norm, get_args(Norm))
    scores = _flattened(scores)
    labels, _ = _class_indices(scores, labels)
    signs = torch.ones_like(scores).scatter_(1, labels[:, None], -1.0)
    hinges = (scores * signs).add_(1).relu_()
    return (hinges if norm == "L1" else hinges.square()).sum() / len(scores)


def euclidean_loss(a: Tensor, b: Tensor) -> Tensor:
    """Compute Caffe's EuclideanLoss, half of the mean squared distance between paired rows.

        loss = Σ ½‖a − b‖² / N

    Args:
        a: N × D. Further axes are flattened into the second.
        b: N × D, likewise.

    Returns:
        A scalar.

    Raises:
        InputError: If the shapes do not match.

    Examples:
        >>> import torch
        >>> from metriclab.losses import caffe
        >>> caffe.euclidean_loss(torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2))
        tensor(12.5000)
    """
    return _difference(a, b).square().sum() / (2 * len(a))


def contrastive_loss(
    a: Tensor, b: Tensor, similar: Tensor, margin: float = 1.0, legacy_version: bool = False
) -> Tensor:
    """Compute Caffe's ContrastiveLoss on explicit pairs, as from a Siamese network.

        loss = Σ ½ (y · d² + (1 − y) · max(margin − d, 0)²) / N, with d = ‖a − b‖

    The rows are not normalised. The gradient is exact, where Caffe divides by d + 1e-4.

    Args:
        a: N × D, the first member of each pair.
        b: N × D, the second member.
        similar: N values y, which are 0 for a dissimilar pair. Any other value counts as 1.
        margin: The distance up to which dissimilar pairs are pushed apart, at least 0. Defaults to 1.0.
        legacy_version: Whether the second term has max(margin − d², 0) instead. Defaults to False.

    Returns:
        A scalar.

    Raises:
        InputError: If the shapes do not match, or `margin` is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import caffe
        >>> a, b = torch.tensor([[0.3, 0.4]]), torch.zeros(1, 2)
        >>> caffe.contrastive_loss(a, b, similar=torch.tensor([0]))
        tensor(0.1250)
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
