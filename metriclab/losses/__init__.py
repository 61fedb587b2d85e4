"""Losses on pairs and triplets, and losses that score classes.

Every loss is a `torch.nn.Module` that is called as `loss(embeddings, labels, miner=None)`. In the formulas, s
is the cosine of two embeddings and d their Euclidean distance at unit length, from 0 to 2. An anchor a has
positives p of its class and negatives n of the other classes.
"""

from metriclab.losses import caffe
from metriclab.losses.adapters import as_loss
from metriclab.losses.arcface import ArcFaceLoss
from metriclab.losses.base import ClassLoss, Loss, PairLoss, Score
from metriclab.losses.caffe_classifiers import (
    CaffeEuclideanLoss,
    CaffeHingeLoss,
    CaffeInfogainLoss,
    CaffeMultinomialLogisticLoss,
    CaffeSigmoidCrossEntropyLoss,
    CaffeSoftmaxLoss,
)
from metriclab.losses.check import check_loss
from metriclab.losses.contrastive import CaffeContrastiveLoss, ContrastiveLoss
from metriclab.losses.cosface import CosFaceLoss
from metriclab.losses.lmnn import LMNNLoss
from metriclab.losses.margin import MarginLoss
from metriclab.losses.multi_similarity import MultiSimilarityLoss
from metriclab.losses.normalized_softmax import NormalizedSoftmaxLoss
from metriclab.losses.proxy_anchor import ProxyAnchorLoss
from metriclab.losses.supcon import SupConLoss
from metriclab.losses.weighted_sum import WeightedSum
from metriclab.losses.weighted_triplet import WeightedTripletLoss

__all__ = [
    "ArcFaceLoss",
    "CaffeContrastiveLoss",
    "CaffeEuclideanLoss",
    "CaffeHingeLoss",
    "CaffeInfogainLoss",
    "CaffeMultinomialLogisticLoss",
    "CaffeSigmoidCrossEntropyLoss",
    "CaffeSoftmaxLoss",
    "ClassLoss",
    "ContrastiveLoss",
    "CosFaceLoss",
    "LMNNLoss",
    "Loss",
    "MarginLoss",
    "MultiSimilarityLoss",
    "NormalizedSoftmaxLoss",
    "PairLoss",
    "ProxyAnchorLoss",
    "Score",
    "SupConLoss",
    "WeightedSum",
    "WeightedTripletLoss",
    "as_loss",
    "caffe",
    "check_loss",
]
