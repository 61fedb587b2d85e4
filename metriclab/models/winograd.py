"""3 × 3 convolutions in a third of the multiplications or fewer, on a CPU in float32.

By Winograd's minimal filtering, an m × m tile of the output is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A for a filter g and
an (m + 2)² tile d of the input. Summed over channels, the middle step is one matrix product for each place
in the tile. PyTorch's CPU convolutions multiply directly.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Where the polynomials are evaluated, beside infinity. These keep the rounding near that of a direct sum.
_POINTS = {3: (0, 1, -1, 2), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
_TRANSFORM_COST = 16  # what taking a value into a tile, or out of one, costs in multiplications
_TILES_AT_ONCE = 512  # enough for quick matrix products, and few enough to stay in cache
_MAX_RELATIVE_COST = 0.7  # as a fraction of a direct convolution's


def best_tile(images: torch.Size, filters: torch.Size) -> int | None:
    """The cheapest side for a tile, given these shapes, or None if the direct way is about as cheap."""
    if len(images) != 4 or filters[2:] != (3, 3):
        return None
    (_, inputs, height, width), outputs = images, filters[0]

    def cost(side: int) -> int:
        places, tiles = (side + 2) ** 2, -(-height // side) * -(-width // side)
        return tiles * places * (inputs * outputs + _TRANSFORM_COST * (inputs + outputs))

    best = min(_POINTS, key=cost)
    return best if cost(best) < _MAX_RELATIVE_COST * 9 * height * width * inputs * outputs else None


def transform(filters: Tensor, tile: int) -> Tensor:
    """G g Gᵀ, as places in a tile × channels in × channels out."""
    both = _filter_transform(tile)
    out = _empty(len(both), filters.shape[1], len(filters))
    torch.mm(both, filters.permute(2, 3, 1, 0).reshape(9, -1), out=out.view(len(both), -1))
    return out


def convolve(images: Tensor, tile: int, transformed: Tensor, bias: Tensor | None) -> Tensor:
    """With stride 1 and padding 1. The result has its channels last in memory."""
    from metriclab.models.winograd_tiles import from_tiles  # numba takes a while to load

    into, back, _ = _transforms(tile)
    out = images.new_empty(len(images), *images.shape[2:], transformed.shape[2])
    plus = (out.new_zeros(out.shape[3]) if bias is None else bias.detach()).numpy()
    for part in _chunks(images, tile):
        from_tiles((_tiles(images[part], into) @ transformed).numpy(), back, plus, out[part].numpy())
    return out.permute(0, 3, 1, 2)


class Convolution(torch.autograd.Function):
    """`convolve` with gradients, which use tiles too: `Convolution.apply(images, filters, bias, tile)`."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, filters: Tensor, bias: Tensor | None, tile: int) -> Tensor:
        ctx.save_for_backward(images, filters)
        ctx.tile = tile
        # A view could not be changed in place by the layers that follow.
        return convolve(images, tile, transform(filters, tile), bias).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, filters), tile = ctx.saved_tensors, ctx.tile
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        grad_images = grad_filters = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_images = convolve(gradient, tile, transform(filters.flip(2, 3).transpose(0, 1), tile), None)
        if ctx.needs_input_grad[1]:  # Gᵀ[Σ (Bᵀ d B) ⊙ (A y Aᵀ)]G, for tiles y of the output's gradient
            (into, _, spread), both = _transforms(tile), _filter_transform(tile)
            total = _empty(len(both), *filters.shape[:2])
            for part in _chunks(images, tile):
                left, right = _tiles(gradient[part], spread), _tiles(images[part], into)
                total.baddbmm_(left.mT, right, beta=1 if part.start else 0)
            grad_filters = (both.T @ total.flatten(1)).view(3, 3, *filters.shape[:2]).permute(2, 3, 0, 1)
        if ctx.needs_input_grad[2]:
            grad_bias = gradient.sum((0, 2, 3))
        return grad_images, grad_filters, grad_bias, None


def _tiles(images: Tensor, matrix: tuple) -> Tensor:
    from metriclab.models.winograd_tiles import to_tiles

    tiles = images.new_empty(
        len(matrix) ** 2, len(images) * _tiles_per_image(images, len(matrix) - 2), images.shape[1]
    )
    to_tiles(images.detach().permute(0, 2, 3, 1).contiguous().numpy(), matrix, tiles.numpy())
    return tiles


def _tiles_per_image(images: Tensor, tile: int) -> int:
    return -(-images.shape[2] // tile) * -(-images.shape[3] // tile)


def _chunks(images: Tensor, tile: int) -> list[slice]:
    size = max(1, _TILES_AT_ONCE // _tiles_per_image(images, tile))
    return [slice(start, start + size) for start in range(0, len(images), size)]


def _empty(*shape: int) -> Tensor:
    # NumPy asks for huge pages, which are quicker to get and to read through.
    return torch.from_numpy(np.empty(shape, np.float32))


@cache
def _filter_transform(tile: int) -> Tensor:
    """G on both axes at once."""
    return torch.tensor(np.kron(_evaluation(tile, 3), _evaluation(tile, 3)), dtype=torch.float32)


def _evaluation(tile: int, terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])


@cache
def _transforms(tile: int) -> list[tuple]:
    """Bᵀ, Aᵀ, and A with a column of zeros on each side, which skip a tile's border."""
    outputs = _evaluation(tile, tile)
    matrices = np.linalg.inv(_evaluation(tile, tile + 2)).T, outputs.T, np.pad(outputs, ((0, 0), (1, 1)))
    return [tuple(map(tuple, matrix.astype(np.float32))) for matrix in matrices]
