"""A better start than random for the vectors that stand for classes."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


@torch.no_grad()
def init_at_class_means(vectors: Tensor, embeddings: Tensor, labels: Tensor) -> None:
    """Turn each row of `vectors` (C × D) to the mean of its class's embeddings, if it has any."""
    sums = torch.zeros(vectors.shape).index_add_(0, labels, embeddings.cpu()).to(vectors)
    turned = normalize(sums) * vectors.norm(dim=1, keepdim=True)
    vectors.copy_(turned.where(sums.any(1, keepdim=True), vectors))
