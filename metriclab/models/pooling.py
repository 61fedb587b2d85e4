"""From local features (N × positions × C) to one vector an image.

No pooling has trained weights, so that what a frozen backbone gives can be cached after it.
"""

from typing import Literal

import torch
from torch import Tensor, nn

Pooling = Literal["native", "avg", "max", "avg_max", "gem", "second_order"]


def max_abs(features: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """The largest magnitudes, or 1 for zeros. Dividing by them makes a formula's floors relative.

    A deep network with random weights can give features of 1e-14.
    """
    largest = features.detach().abs().amax(dim, keepdim=True)
    return torch.where(largest > 0, largest, 1.0)


class Average(nn.Module):
    """Global average pooling."""

    def forward(self, features: Tensor) -> Tensor:
        return features.mean(1)


class Max(nn.Module):
    """Global max pooling, also known as MAC."""

    def forward(self, features: Tensor) -> Tensor:
        return features.amax(1)


class AverageMax(nn.Module):
    """The sum of global average pooling and global max pooling."""

    def forward(self, features: Tensor) -> Tensor:
        return features.mean(1) + features.amax(1)


class GeM(nn.Module):
    """Generalised mean, (mean of x³)^⅓ over the positive part (Radenović, Tolias and Chum, 2019)."""

    def forward(self, features: Tensor) -> Tensor:
        scale = max_abs(features, dim=(1, 2))
        return (features / scale).clamp_min(1e-6).pow(3).mean(1).pow(1 / 3) * scale[:, 0]


class SecondOrder(nn.Module):
    """Compact bilinear pooling (Gao, Beijbom, Zhang and Darrell, 2016), with a signed square root.

    For fixed random signs A and B, the mean of (Ax) ⊙ (Bx) over positions has the same inner products, in
    expectation, as the mean of x·xᵀ, in `width` numbers instead of C².
    """

    signs: Tensor

    def __init__(self, channels: int, width: int = 4096) -> None:
        super().__init__()
        # The same signs for every seed, so that runs share cached features.
        draws = torch.randint(2, (channels, 2 * width), generator=torch.Generator().manual_seed(0))
        self.register_buffer("signs", (2 * draws - 1).to(torch.int8))

    def forward(self, features: Tensor) -> Tensor:
        features = features / max_abs(features, dim=(1, 2))
        left, right = (features @ self.signs.to(features.dtype)).chunk(2, dim=-1)
        moments = nn.functional.normalize((left * right).mean(1), dim=1)
        return moments / (moments.abs() + 1e-4).sqrt()  # a signed root whose slope at 0 is finite


def create_pooling(name: Pooling, channels: int) -> nn.Module:
    if name == "second_order":
        return SecondOrder(channels)
    return {"native": nn.Identity, "avg": Average, "max": Max, "avg_max": AverageMax, "gem": GeM}[name]()
