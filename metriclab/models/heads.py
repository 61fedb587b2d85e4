"""How a head's projection starts: at random, or fitted to the backbone's features."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.models.embedder import Head
from metriclab.models.pooling import Pooling


@dataclass(frozen=True)
class LinearHead:
    """Starts as a random rotation, which keeps the backbone's distances as far as `dim` allows."""

    pooling: Pooling = "native"
    dim: int | Literal["auto"] = "auto"
    frozen: bool = False
    fitted: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.dim != "auto" and self.dim < 2:
            raise InputError(f"head.dim must be 2 or more, not {self.dim}.")

    def create(self, width: int) -> Head:
        head = Head(width, min(width, 512) if self.dim == "auto" else self.dim)
        if self.fitted and head.dim > width:
            raise InputError(f"head.dim={head.dim} cannot be fitted to features of only {width} dimensions.")
        assert head.projection is not None
        nn.init.orthogonal_(head.projection.weight)
        nn.init.zeros_(head.projection.bias)
        return head.requires_grad_(not self.frozen)

    @torch.no_grad()
    def fit(self, head: Head, features: Tensor, labels: Tensor) -> None:
        """Set the projection from training features (N × width) and their labels (0..C-1)."""
        features = nn.functional.normalize(features.double(), dim=1)
        mean = features.mean(0)
        matrix = self.matrix(features - mean, labels, head.dim)
        matrix = (
            matrix * head.dim**0.5 / matrix.norm()
        )  # a rotation's size, so that learning rates carry over
        assert head.projection is not None
        head.projection.weight.copy_(matrix)
        head.projection.bias.copy_(-matrix @ mean)

    def matrix(self, centred: Tensor, labels: Tensor, dim: int) -> Tensor:
        """The dim × width projection of centred features."""
        return _principal_axes(centred, dim)


@dataclass(frozen=True)
class WhiteningHead(LinearHead):
    """Whitens by the within-class covariance plus `shrinkage` times its mean eigenvalue."""

    shrinkage: float = 0.1
    fitted: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shrinkage <= 0:
            raise InputError(f"head.shrinkage must be above 0, not {self.shrinkage}.")

    def matrix(self, centred: Tensor, labels: Tensor, dim: int) -> Tensor:
        sizes = labels.bincount()
        means = (
            centred.new_zeros(len(sizes), centred.shape[1]).index_add_(0, labels, centred) / sizes[:, None]
        )
        within = centred - means[labels]
        variances, axes = torch.linalg.eigh(within.T @ within)
        if variances.mean() <= 0:
            raise InputError("head=whitening needs classes with two or more different images.")
        whiten = (axes / (variances.clamp_min(0) + self.shrinkage * variances.mean()).sqrt()).T
        return _principal_axes(centred @ whiten.T, dim) @ whiten


@dataclass(frozen=True)
class LMNNHead(LinearHead):
    """The map that `metriclab.estimators.LMNN` learns."""

    n_neighbors: int = 3
    mu: float = 0.5
    max_iter: int = 20
    fitted: ClassVar[bool] = True

    def matrix(self, centred: Tensor, labels: Tensor, dim: int) -> Tensor:
        from metriclab.estimators import LMNN

        solver = LMNN(self.n_neighbors, mu=self.mu, n_components=dim, max_iter=self.max_iter, random_state=0)
        return torch.from_numpy(
            np.asarray(solver.fit(centred.numpy(), labels.numpy()).components_, np.float64)
        )


def _principal_axes(centred: Tensor, dim: int) -> Tensor:
    return torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :dim].T
