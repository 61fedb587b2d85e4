"""The three initialisations of the projection head, each fitted to the backbone's features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.models.embedder import Head
from metriclab.models.pooling import Pooling

Candidates = Iterator[tuple[str, Tensor]]  # a setting in words, and the dim × width matrix that it gives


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
    can_widen: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.dim != "auto" and self.dim < 2:
            raise InputError(f"head.dim must be 2 or more, not {self.dim}.")
        if self.fit_images is not None and self.fit_images < 0:
            raise InputError(f"head.fit_images must be 0 or more, or null for all, not {self.fit_images}.")

    def create(self, width: int) -> Head:
        head = Head(width, width if self.dim == "auto" else self.dim)
        if head.dim > width and not self.can_widen:
            raise InputError(f"head.dim={head.dim} cannot be fitted to features of only {width} dimensions.")
        assert head.projection is not None
        nn.init.orthogonal_(head.projection.weight)
        nn.init.zeros_(head.projection.bias)
        return head.requires_grad_(not self.frozen)

    def starts(self, head: Head, features: Tensor, labels: Tensor) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The states that `head` could start in, from N × width training features; the usual one first."""
        assert head.projection is not None
        features = nn.functional.normalize(features.double(), dim=1, eps=1e-100)
        mean, rotation = features.mean(0), head.projection.weight.detach().cpu().double()
        for setting, matrix in self.matrices(features - mean, labels, rotation):
            weight = matrix * rotation.norm() / matrix.norm()  # so that learning rates carry over
            yield setting, {"projection.weight": weight.float(), "projection.bias": -(weight @ mean).float()}

    def matrices(self, centred: Tensor, labels: Tensor, rotation: Tensor) -> Candidates:
        yield "", rotation


@dataclass(frozen=True)
class WhiteningHead(LinearHead):
    """Whitens by the within-class covariance plus `shrinkage` times its mean eigenvalue."""

    shrinkage: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(_as_list(self.shrinkage), default=0) <= 0:
            raise InputError(f"head.shrinkage must be above 0, not {self.shrinkage}.")

    def matrices(self, centred: Tensor, labels: Tensor, rotation: Tensor) -> Candidates:
        dim, sizes = len(rotation), labels.bincount().clamp_min(1)
        sums = centred.new_zeros(len(sizes), centred.shape[1]).index_add_(0, labels, centred)
        within = centred - (sums / sizes[:, None])[labels]
        variances, axes = torch.linalg.eigh(within.T @ within)
        mean_variance = variances.mean().clamp_min(1e-12)  # where no class varies, nothing is whitened
        for shrinkage in _as_list(self.shrinkage):
            whiten = (axes / (variances.clamp_min(0) + shrinkage * mean_variance).sqrt()).T
            projection = rotation if dim >= len(whiten) else _principal_components(centred @ whiten.T, dim)
            yield f"head.shrinkage={shrinkage}", projection @ whiten


@dataclass(frozen=True)
class LMNNHead(LinearHead):
    """The map that `metriclab.estimators.LMNN` learns. Converged, it serves unseen classes badly."""

    n_neighbors: int = 3
    mu: float = 0.5
    max_iter: int | Sequence[int] = 4
    can_widen: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(_as_list(self.max_iter), default=-1) < 0 or self.n_neighbors < 1 or not 0 < self.mu <= 1:
            raise InputError("head=lmnn needs max_iter from 0, n_neighbors from 1, and mu above 0, up to 1.")

    def matrices(self, centred: Tensor, labels: Tensor, rotation: Tensor) -> Candidates:
        from metriclab.estimators import LMNN

        for max_iter in _as_list(self.max_iter):
            solver = LMNN(self.n_neighbors, self.mu, len(rotation), max_iter, random_state=0)
            components = solver.fit(centred.numpy(), labels.numpy()).components_
            yield f"head.max_iter={max_iter}", torch.tensor(components, dtype=torch.float64)


def _principal_components(points: Tensor, count: int) -> Tensor:
    """The directions in which centred points spread most, one in each row."""
    return torch.linalg.eigh((points.T @ points).float()).eigenvectors.flip(1).T[:count].double()


def _as_list(setting: object) -> list:
    return np.ravel(setting).tolist()  # type: ignore[call-overload]
