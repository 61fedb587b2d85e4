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
    """B × C logits scale · w_c·x + b_c. The embeddings x have unit length, so `scale` sets their range."""

    def __init__(self, num_classes: int, embedding_dim: int, scale: float = 8.0) -> None:
        super().__init__(num_classes, embedding_dim)
        self.scale = require_positive("scale", scale)
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def logits(self, batch: Batch) -> Tensor:
        unit = batch.unit
        return torch.addmm(self.bias.to(unit.dtype), unit, self.weight.to(unit.dtype).T, alpha=self.scale)


class CaffeSoftmaxLoss(LinearClassifier):
    """`caffe.softmax_loss` of a linear classifier."""

    def measure(self, batch: Batch) -> Score:
        return Score(caffe.softmax_loss(self.logits(batch), batch.labels))


class CaffeMultinomialLogisticLoss(LinearClassifier):
    """`caffe.multinomial_logistic_loss` of a linear classifier's softmax."""

    def measure(self, batch: Batch) -> Score:
        return Score(caffe.multinomial_logistic_loss(self.logits(batch).softmax(1), batch.labels))


class CaffeSigmoidCrossEntropyLoss(LinearClassifier):
    """`caffe.sigmoid_cross_entropy_loss` of a linear classifier: each class against all others."""

    def __init__(self, num_classes: int, embedding_dim: int, scale: float = 8.0) -> None:
        super().__init__(num_classes, embedding_dim, scale)
        # Starting at the prior keeps the C − 1 wrong classes from dominating the gradient.
        nn.init.constant_(self.bias, -math.log(max(num_classes - 1, 1)))

    def measure(self, batch: Batch) -> Score:
        logits = self.logits(batch)
        targets = torch.zeros_like(logits).scatter_(1, batch.labels[:, None], 1.0)
        return Score(caffe.sigmoid_cross_entropy_loss(logits, targets))


class CaffeHingeLoss(LinearClassifier):
    """`caffe.hinge_loss` of a linear classifier: each class against all others."""

    def __init__(
        self, num_classes: int, embedding_dim: int, scale: float = 1.0, norm: caffe.Norm = "L2"
    ) -> None:
        super().__init__(num_classes, embedding_dim, scale)
        require_choice("norm", norm, get_args(caffe.Norm))
        self.norm = norm
        # The C − 1 wrong classes start on their margin, so that they do not dominate the gradient.
        nn.init.constant_(self.bias, -1.0)

    def measure(self, batch: Batch) -> Score:
        return Score(caffe.hinge_loss(self.logits(batch), batch.labels, self.norm))


class CaffeInfogainLoss(LinearClassifier):
    """`caffe.infogain_loss` of a linear classifier.

    H is read from the file `matrix`, or else is label smoothing: (1 − smoothing) · I + smoothing / C,
    with a `smoothing` of 0.1 if none is given.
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
        logits = self.logits(batch)
        if self.H is None:  # only the batch's rows are built: all of H would take 512 MB for 11,318 classes
            gains = torch.full_like(logits, self.smoothing / self.num_classes)
            gains.scatter_(1, batch.labels[:, None], 1 - self.smoothing + self.smoothing / self.num_classes)
        else:
            gains = self.H[batch.labels]
        return Score(caffe.infogain_cost(logits, gains).mean())


class CaffeEuclideanLoss(ClassLoss):
    """`caffe.euclidean_loss` between each unit-length embedding and its class's learned centre.

    It only pulls, and is least when all embeddings coincide: add it to a loss that also pushes.
    """

    stands_alone = False

    def measure(self, batch: Batch) -> Score:
        return Score(caffe.euclidean_loss(batch.unit, F.embedding(batch.labels, self.weight)))
