"""3 × 3 convolutions in a third of the multiplications or fewer, for inference on a CPU in float32.

By Winograd's minimal filtering, an m × m tile of the output is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A for a filter g and
an (m + 2)² tile d of the input. Summed over channels, the middle step is one matrix product for each place
in the tile. PyTorch's CPU convolutions multiply directly.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

# Where the polynomials are evaluated, beside infinity. These keep the rounding near that of a direct sum.
_POINTS = {3: (0, 1, -1, 2), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
_TRANSFORMING = 16  # what taking a value into a tile, or out of one, costs in multiplications
_WORTHWHILE = 0.7  # of the direct cost


def best_tile(images: torch.Size, filters: torch.Size) -> int | None:
    """The cheapest side for a tile, given these shapes, or None if the direct way is about as cheap."""
    if len(images) != 4 or filters[2:] != (3, 3):
        return None
    (_, inputs, height, width), outputs = images, filters[0]

    def cost(side: int) -> int:
        places, tiles = (side + 2) ** 2, -(-height // side) * -(-width // side)
        return tiles * places * (inputs * outputs + _TRANSFORMING * (inputs + outputs))

    best = min(_POINTS, key=cost)
    return best if cost(best) < _WORTHWHILE * 9 * height * width * inputs * outputs else None


def transform(filters: Tensor, tile: int) -> Tensor:
    """G g Gᵀ, as places in a tile × channels in × channels out."""
    one_axis = _evaluation(tile, 3)
    both = torch.tensor(np.kron(one_axis, one_axis), dtype=torch.float32)
    # NumPy asks for huge pages, which are quicker to get and to read through.
    out = torch.from_numpy(np.empty((len(both), filters.shape[1], len(filters)), np.float32))
    torch.mm(both, filters.permute(2, 3, 1, 0).reshape(9, -1), out=out.view(len(both), -1))
    return out


def convolve(images: Tensor, tile: int, transformed: Tensor, bias: Tensor | None) -> Tensor:
    """With stride 1 and padding 1. The result has its channels last in memory."""
    from metriclab.models.winograd_tiles import from_tiles, to_tiles  # numba takes a while to load

    into, back = _transforms(tile)
    (count, inputs, height, width), (places, _, outputs) = images.shape, transformed.shape
    tiles = images.new_empty(places, count * -(-height // tile) * -(-width // tile), inputs)
    to_tiles(images.permute(0, 2, 3, 1).contiguous().numpy(), into, tiles.numpy())
    tiles = tiles @ transformed
    out = images.new_empty(count, height, width, outputs)
    from_tiles(
        tiles.numpy(), back, (out.new_zeros(outputs) if bias is None else bias.detach()).numpy(), out.numpy()
    )
    return out.permute(0, 3, 1, 2)


def _evaluation(tile: int, terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])


@cache
def _transforms(tile: int) -> list[tuple]:
    """Bᵀ and Aᵀ."""
    matrices = np.linalg.inv(_evaluation(tile, tile + 2)).T, _evaluation(tile, tile).T
    return [tuple(map(tuple, matrix.astype(np.float32))) for matrix in matrices]
