"""How a head's projection starts: at random, or fitted to the backbone's features."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.models.embedder import Head
from metriclab.models.pooling import Pooling


@dataclass(frozen=True)
class LinearHead:
    """Starts by centring the features, and then turns them by a random rotation.

    Features after a ReLU share a large mean, which squeezes all distances together and hides them from a
    loss's margins. The mean is taken over `fit_images` training images: all for None, and none for 0.
    """

    pooling: Pooling = "native"
    dim: int | Literal["auto"] = "auto"
    frozen: bool = False
    fit_images: int | None = 512

    def __post_init__(self) -> None:
        if self.dim != "auto" and self.dim < 2:
            raise InputError(f"head.dim must be 2 or more, not {self.dim}.")
        if self.fit_images is not None and self.fit_images < 0:
            raise InputError(f"head.fit_images must be 0 or more, or null for all, not {self.fit_images}.")

    def create(self, width: int) -> Head:
        head = Head(width, min(width, 512) if self.dim == "auto" else self.dim)
        assert head.projection is not None
        nn.init.orthogonal_(head.projection.weight)
        nn.init.zeros_(head.projection.bias)
        return head.requires_grad_(not self.frozen)

    @torch.no_grad()
    def fit(self, head: Head, features: Tensor, labels: Tensor) -> None:
        """Set the projection from training features (N × width) and their labels (0..C-1)."""
        features = nn.functional.normalize(features.double(), dim=1)
        mean = features.mean(0)
        assert head.projection is not None
        matrix = self.matrix(features - mean, labels, head.projection.weight.cpu().double())
        matrix = (
            matrix * head.dim**0.5 / matrix.norm()
        )  # a rotation's size, so that learning rates carry over
        head.projection.weight.copy_(matrix)
        head.projection.bias.copy_(-matrix @ mean)

    def matrix(self, centred: Tensor, labels: Tensor, rotation: Tensor) -> Tensor:
        """The dim × width projection of centred features, in place of the random `rotation`."""
        return rotation


@dataclass(frozen=True)
class WhiteningHead(LinearHead):
    """Whitens by the within-class covariance plus `shrinkage` times its mean eigenvalue."""

    shrinkage: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shrinkage <= 0:
            raise InputError(f"head.shrinkage must be above 0, not {self.shrinkage}.")

    def matrix(self, centred: Tensor, labels: Tensor, rotation: Tensor) -> Tensor:
        sizes = labels.bincount().clamp_min(1)
        means = (
            centred.new_zeros(len(sizes), centred.shape[1]).index_add_(0, labels, centred) / sizes[:, None]
        )
        within = centred - means[labels]
        variances, axes = torch.linalg.eigh(within.T @ within)
        if variances.mean() <= 0:
            raise InputError("head=whitening needs classes with two or more different images.")
        whiten = (axes / (variances.clamp_min(0) + self.shrinkage * variances.mean()).sqrt()).T
        white = centred @ whiten.T
        widest_first = torch.linalg.eigh(white.T @ white).eigenvectors.flip(1).T
        return widest_first[: _fitted_dim(rotation)] @ whiten


@dataclass(frozen=True)
class LMNNHead(LinearHead):
    """The map that `metriclab.estimators.LMNN` learns."""

    n_neighbors: int = 3
    mu: float = 0.5
    max_iter: int = 4  # a converged map fits the training classes too well to serve unseen ones

    def matrix(self, centred: Tensor, labels: Tensor, rotation: Tensor) -> Tensor:
        from metriclab.estimators import LMNN

        dim = _fitted_dim(rotation)
        solver = LMNN(self.n_neighbors, mu=self.mu, n_components=dim, max_iter=self.max_iter, random_state=0)
        return torch.from_numpy(
            np.asarray(solver.fit(centred.numpy(), labels.numpy()).components_, np.float64)
        )


def _fitted_dim(rotation: Tensor) -> int:
    dim, width = rotation.shape
    if dim > width:
        raise InputError(f"head.dim={dim} cannot be fitted to features of only {width} dimensions.")
    return dim
