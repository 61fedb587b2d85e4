"""Lengths, cosines and distances on the unit sphere.

The gradients are written out, because autograd's are infinite at distance 0, take two matrix products
where one will do, and make about twice as many passes over memory.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable


def full_precision(device: torch.device) -> AbstractContextManager:
    """Turn autocast off: under it even a product of float32 tensors comes out in 16 bits."""
    if torch.amp.is_autocast_available(kind := device.type) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return nullcontext()


def at_least_float32(values: Tensor) -> Tensor:
    """`values` in float32, unless they are float64."""
    return values if values.dtype == torch.float64 else values.float()


def affine(values: Tensor, scale: float, shift: float) -> Tensor:
    """scale · values + shift, in one pass."""
    return torch.rsub(values, shift, alpha=-scale)


class _UnitLength(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        length = torch.threshold_(torch.linalg.vector_norm(rows, dim=1, keepdim=True), 1e-12, 1.0)
        unit = rows / length
        ctx.save_for_backward(unit, length)
        return unit

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        unit, length = ctx.saved_tensors
        scratch = grad * unit
        radial = scratch.sum(1, keepdim=True)
        return torch.addcmul(grad, unit, radial, value=-1, out=scratch).div_(length)


def unit_length(rows: Tensor) -> Tensor:
    """Scale each row to length 1. A row of zeros stays as it is."""
    return _UnitLength.apply(rows)


class _Cosines(Function):
    @staticmethod
    def forward(ctx: Any, unit: Tensor, references: Tensor) -> Tensor:
        ctx.save_for_backward(references)
        return unit @ references.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (references,) = ctx.saved_tensors
        size = len(grad)
        # A batch embedding is both a row and a column of the square part.
        square = grad[:, :size]
        result = square.T.clone(memory_format=torch.contiguous_format).add_(square) @ references[:size]
        if len(references) > size:
            result.addmm_(grad[:, size:], references[size:])
        return result, None


def cosines(unit: Tensor, references: Tensor) -> Tensor:
    """B × M cosines of `unit` with `references`, whose first B rows are `unit` and the rest constants."""
    return _Cosines.apply(unit, references)


class _Distances(Function):
    @staticmethod
    def forward(ctx: Any, similarity: Tensor) -> Tensor:
        # The cosine of a vector with its copy misses 1 by rounding, which the root would magnify.
        rounding = 8 * torch.finfo(similarity.dtype).eps
        distance = torch.threshold_(affine(similarity, -2, 2), rounding, 0.0).sqrt_()
        ctx.save_for_backward(distance)
        return distance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (distance,) = ctx.saved_tensors
        divisor = torch.threshold(distance, 0.0, torch.inf)
        return torch.div(grad, divisor, out=divisor).neg_()


def distances(similarity: Tensor) -> Tensor:
    """Euclidean distances √(2 − 2·cosine) between unit vectors, with a gradient of 0 at distance 0."""
    return _Distances.apply(similarity)
