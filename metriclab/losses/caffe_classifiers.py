"""Caffe's losses on top of one learned row for each class."""

import math
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metriclab.errors import InputError
from metriclab.losses import caffe
from metriclab.losses.base import ClassLoss, Score
from metriclab.losses.infogain_matrix import read_infogain_matrix
from metriclab.mining import Batch
from metriclab.range_checks import require_choice, require_positive, require_within


class LinearClassifier(ClassLoss):
    """The base of Caffe's classification losses, with the logits scale · w·x + b for unit-length x."""

    def __init__(self, num_classes: int, embedding_dim: int, scale: float = 8.0) -> None:
        super().__init__(num_classes, embedding_dim)
        self.scale = require_positive("scale", scale)
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def logits(self, batch: Batch) -> Tensor:
        """Apply the classifier.

        Args:
            batch: B × D embeddings.

        Returns:
            The B × C logits.
        """
        unit = batch.unit
        return torch.addmm(self.bias.to(unit.dtype), unit, self.weight.to(unit.dtype).T, alpha=self.scale)


class CaffeSoftmaxLoss(LinearClassifier):
    """Caffe 1.0's softmax loss on a linear classifier.

        loss = mean of −log softmax(z)_y

    The logits are z = scale · w·x + b, for an embedding x at unit length whose label is y. Use it as the
    plain classification baseline. Unlike `NormalizedSoftmaxLoss`, it has a bias and does not normalise the
    class vectors.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.
        scale: The factor on w·x, above 0. Defaults to 8.0.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import CaffeSoftmaxLoss
        >>> loss = CaffeSoftmaxLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        return Score(caffe.softmax_loss(self.logits(batch), batch.labels))


class CaffeMultinomialLogisticLoss(LinearClassifier):
    """Caffe 1.0's multinomial logistic loss on the softmax of a linear classifier.

        loss = mean of −log max(softmax(z)_y, 1e-20)

    The logits are z = scale · w·x + b, for an embedding x at unit length whose label is y. Use it to follow a
    Caffe recipe. Otherwise `CaffeSoftmaxLoss` computes the same more stably.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.
        scale: The factor on w·x, above 0. Defaults to 8.0.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import CaffeMultinomialLogisticLoss
        >>> loss = CaffeMultinomialLogisticLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        return Score(caffe.multinomial_logistic_loss(self.logits(batch).softmax(1), batch.labels))


class CaffeSigmoidCrossEntropyLoss(LinearClassifier):
    """Caffe 1.0's sigmoid cross-entropy on a linear classifier, with each class against all others.

        loss = mean of −log sigmoid(z_y) − Σ_{c ≠ y} log sigmoid(−z_c)

    The logits are z = scale · w·x + b, for an embedding x at unit length whose label is y. The bias starts at
    the class prior. Use it as a baseline in which classes do not compete through a softmax.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.
        scale: The factor on w·x, above 0. Defaults to 8.0.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import CaffeSigmoidCrossEntropyLoss
        >>> loss = CaffeSigmoidCrossEntropyLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    def __init__(self, num_classes: int, embedding_dim: int, scale: float = 8.0) -> None:
        super().__init__(num_classes, embedding_dim, scale)
        # Starting at the prior keeps the C − 1 wrong classes from dominating the gradient.
        nn.init.constant_(self.bias, -math.log(max(num_classes - 1, 1)))

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        logits = self.logits(batch)
        targets = torch.zeros_like(logits).scatter_(1, batch.labels[:, None], 1.0)
        return Score(caffe.sigmoid_cross_entropy_loss(logits, targets))


class CaffeHingeLoss(LinearClassifier):
    """Caffe 1.0's hinge loss on a linear classifier, with each class against all others.

        loss = mean of max(0, 1 − z_y) + Σ_{c ≠ y} max(0, 1 + z_c)

    The logits are z = scale · w·x + b, for an embedding x at unit length whose label is y. The bias starts at
    −1. Use it as a baseline that trains the classifier as a linear SVM.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.
        scale: The factor on w·x, above 0. Defaults to 1.0.
        norm: "L1" for the formula above, or "L2" to square each term. Defaults to "L2".

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import CaffeHingeLoss
        >>> loss = CaffeHingeLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    def __init__(
        self, num_classes: int, embedding_dim: int, scale: float = 1.0, norm: caffe.Norm = "L2"
    ) -> None:
        super().__init__(num_classes, embedding_dim, scale)
        require_choice("norm", norm, get_args(caffe.Norm))
        self.norm = norm
        # The C − 1 wrong classes start on their margin, so that they do not dominate the gradient.
        nn.init.constant_(self.bias, -1.0)

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        return Score(caffe.hinge_loss(self.logits(batch), batch.labels, self.norm))


class CaffeInfogainLoss(LinearClassifier):
    """Caffe 1.0's infogain loss on a linear classifier, which is a cross-entropy with soft targets.

        loss = mean of −Σ_c H[y,c] · log max(softmax(z)_c, 1e-20)

    The logits are z = scale · w·x + b, for an embedding x at unit length whose label is y. Use it for label
    smoothing, or with a matrix H that makes some confusions cost less than others.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.
        scale: The factor on w·x, above 0. Defaults to 8.0.
        smoothing: From 0 to 1. It makes H = (1 − smoothing) · I + smoothing / C. Defaults to 0.1 if there is
            no `matrix`.
        matrix: A file that holds the C × C matrix H, as `.npy` or as UTF-8 text with one row a line. Defaults
            to None.

    Raises:
        InputError: If a setting is out of range, if both `smoothing` and `matrix` are given, or if the file
            does not hold C × C finite numbers of at least 0.

    Examples:
        >>> import torch
        >>> from metriclab.losses import CaffeInfogainLoss
        >>> loss = CaffeInfogainLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    H: Tensor | None

    def __init__(
        self,
        num_classes: int,
        embedding_dim: int,
        scale: float = 8.0,
        smoothing: float | None = None,
        matrix: str | Path | None = None,
    ) -> None:
        super().__init__(num_classes, embedding_dim, scale)
        if matrix is not None and smoothing is not None:
            raise InputError("The infogain loss takes a matrix or a smoothing, not both. Leave one out.")
        self.smoothing = require_within("smoothing", 0.1 if smoothing is None else smoothing, 0, 1)
        gains = None if matrix is None else read_infogain_matrix(Path(matrix), num_classes)
        self.register_buffer("H", gains, persistent=False)

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        logits = self.logits(batch)
        if self.H is None:  # only the batch's rows are built: all of H would take 512 MB for 11,318 classes
            gains = torch.full_like(logits, self.smoothing / self.num_classes)
            gains.scatter_(1, batch.labels[:, None], 1 - self.smoothing + self.smoothing / self.num_classes)
        else:
            gains = self.H[batch.labels]
        return Score(caffe.infogain_cost(logits, gains).mean())


class CaffeEuclideanLoss(ClassLoss):
    """Caffe 1.0's Euclidean loss as a center loss, which pulls each embedding to its class's centre.

        loss = mean of ½‖x − w_y‖²

    x is an embedding at unit length, and w_y its class's row of `weight`. The loss is least when all
    embeddings coincide, so use it only in a `WeightedSum` with a loss that also pushes.

    `loss(embeddings, labels)` takes B × D embeddings and B labels from 0 to C − 1, and returns a scalar.

    Args:
        num_classes: C, the number of training classes.
        embedding_dim: D, the width of the embeddings.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.losses import CaffeEuclideanLoss
        >>> loss = CaffeEuclideanLoss(num_classes=3, embedding_dim=8)
        >>> loss(torch.randn(4, 8), torch.tensor([0, 0, 1, 2])).backward()
        >>> loss.weight.grad.shape
        torch.Size([3, 8])
    """

    stands_alone = False

    def measure(self, batch: Batch) -> Score:
        """Compute the loss of `batch` against the class vectors."""
        return Score(caffe.euclidean_loss(batch.unit, F.embedding(batch.labels, self.weight)))
