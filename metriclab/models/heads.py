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
    """The settings of a linear projection head that starts by centring the features and rotating them.

    A head pools the backbone's features, projects them and scales the result to unit length. Features after a
    ReLU have a large common mean, which squeezes all distances together and hides them from a loss's margins.
    So the projection starts by removing that mean, followed by a random rotation.

    Args:
        pooling: "native" for the backbone's own, or "avg", "max", "avg_max", "gem" or "second_order".
            Defaults to "native".
        dim: The width of the embeddings, at least 2. Defaults to "auto", which in a run is the features'
            width, up to 512.
        frozen: Whether the head stays as it started while the backbone trains. Defaults to False.
        fit_images: How many training images the start is fitted on. None takes all, and 0 leaves it random.
            Defaults to 512.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.models.heads import LinearHead
        >>> head = LinearHead(dim=4).create(width=16)
        >>> head(torch.ones(2, 16)).shape
        torch.Size([2, 4])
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
        """Build the head, with a random orthogonal projection.

        Args:
            width: The number of features that the pooling gives.

        Returns:
            A module from N × width features to N × dim unit embeddings. With `dim="auto"`, dim is `width`.

        Raises:
            InputError: If `dim` is above `width`, and this kind of head cannot be fitted to that.
        """
        head = Head(width, width if self.dim == "auto" else self.dim)
        if head.dim > width and not self.can_widen:
            raise InputError(f"head.dim={head.dim} cannot be fitted to features of only {width} dimensions.")
        assert head.projection is not None
        nn.init.orthogonal_(head.projection.weight)
        nn.init.zeros_(head.projection.bias)
        return head.requires_grad_(not self.frozen)

    def initial_states(
        self, head: Head, features: Tensor, labels: Tensor
    ) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Fit the candidate initialisations of a head, among which validation chooses.

        Args:
            head: What `create` built. It is left unchanged.
            features: N × width training features, on the CPU.
            labels: Their N class numbers.

        Yields:
            The candidate's setting in words, and a state dict for `head`. The default candidate comes first.
        """
        assert head.projection is not None
        features = nn.functional.normalize(features.double(), dim=1, eps=1e-100)
        mean, rotation = features.mean(0), head.projection.weight.detach().cpu().double()
        for setting, matrix in self.matrices(features - mean, labels, rotation):
            weight = matrix * rotation.norm() / matrix.norm()  # so that learning rates carry over
            yield setting, {"projection.weight": weight.float(), "projection.bias": -(weight @ mean).float()}

    def matrices(self, centred: Tensor, labels: Tensor, rotation: Tensor) -> Candidates:
        """Give the candidate projections, up to scale. This is the method that a subclass overrides.

        Args:
            centred: N × width features, scaled to unit length and then centred, in float64.
            labels: Their N class numbers.
            rotation: The head's random dim × width projection.

        Yields:
            The candidate's setting in words, and its dim × width matrix.
        """
        yield "", rotation


@dataclass(frozen=True)
class WhiteningHead(LinearHead):
    """The settings of a linear head that starts by whitening the within-class covariance S.

        W = (S + shrinkage · mean eigenvalue of S · I)^(−1/2)

    If `dim` is below the features' width, the principal components of the whitened features are kept. This is
    the default head for photos, since it fits a pretrained backbone to the classes before any training.

    Args:
        pooling: "native" for the backbone's own, or "avg", "max", "avg_max", "gem" or "second_order".
            Defaults to "native".
        dim: The width of the embeddings, at least 2. Defaults to "auto", which in a run is the features'
            width, up to 512.
        frozen: Whether the head stays as it started while the backbone trains. Defaults to False.
        fit_images: How many training images the start is fitted on. None takes all, and 0 leaves it random.
            Defaults to 512.
        shrinkage: A number above 0, or several for validation to choose from. A larger one whitens less.
            Defaults to 1.0.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.models.heads import WhiteningHead
        >>> settings = WhiteningHead(dim=4, shrinkage=[1, 10])
        >>> head = settings.create(width=16)
        >>> starts = dict(settings.initial_states(head, torch.randn(40, 16), torch.arange(40) // 4))
        >>> head.load_state_dict(starts["head.shrinkage=10"])
        <All keys matched successfully>
    """

    shrinkage: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(_as_list(self.shrinkage), default=0) <= 0:
            raise InputError(f"head.shrinkage must be above 0, not {self.shrinkage}.")

    def matrices(self, centred: Tensor, labels: Tensor, rotation: Tensor) -> Candidates:
        """Yield one whitening matrix for each `shrinkage`."""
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
    """The settings of a linear head that starts as the map that `metriclab.estimators.LMNN` learns.

    The solver is stopped early, because a converged map serves unseen classes badly. `dim` cannot be above
    the features' width.

    Args:
        pooling: "native" for the backbone's own, or "avg", "max", "avg_max", "gem" or "second_order".
            Defaults to "native".
        dim: The width of the embeddings, at least 2. Defaults to "auto", which in a run is the features'
            width, up to 512.
        frozen: Whether the head stays as it started while the backbone trains. Defaults to False.
        fit_images: How many training images the start is fitted on. None takes all, and 0 leaves it random.
            Defaults to 512.
        n_neighbors: The number of target neighbours, at least 1. Defaults to 3.
        mu: The weight of the push against the pull, above 0 and up to 1. Defaults to 0.5.
        max_iter: The solver's iterations, or several counts for validation to choose from. Defaults to 4.

    Raises:
        InputError: If a setting is out of range.
    """

    n_neighbors: int = 3
    mu: float = 0.5
    max_iter: int | Sequence[int] = 4
    can_widen: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(_as_list(self.max_iter), default=-1) < 0 or self.n_neighbors < 1 or not 0 < self.mu <= 1:
            raise InputError("head=lmnn needs max_iter from 0, n_neighbors from 1, and mu above 0, up to 1.")

    def matrices(self, centred: Tensor, labels: Tensor, rotation: Tensor) -> Candidates:
        """Yield one LMNN map for each `max_iter`."""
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
