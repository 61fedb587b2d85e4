"""Initialises proxies and class signatures at their class means."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


@torch.no_grad()
def init_at_class_means(vectors: Tensor, embeddings: Tensor, labels: Tensor) -> None:
    """Point each row of `vectors` (C × D) at its class's mean embedding, if it has any, keeping its norm."""
    sums = torch.zeros(vectors.shape).index_add_(0, labels, embeddings.cpu()).to(vectors)
    means = normalize(sums) * vectors.norm(dim=1, keepdim=True)
    vectors.copy_(means.where(sums.any(1, keepdim=True), vectors))
