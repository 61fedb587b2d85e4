"""Counting triplets without listing them, in B² log B time and B² memory."""

import torch
from torch import Tensor

from metriclab.mining.geometry import affine, full_precision
from metriclab.mining.pairs import MASK_VALUE, Pairs

# How many elements are worked on at once: what stays in a CPU's cache, or what keeps a GPU busy.
CPU_BLOCK, GPU_BLOCK = 2**19, 2**25
# Up to this many limits in a row, vectorised comparisons with all of them beat a binary search.
MAX_LINEAR_THRESHOLDS = 64


def count_triplets(
    positives: Pairs, negatives: Pairs, high: Tensor, low: Tensor | None = None
) -> tuple[Pairs, Pairs]:
    """Weight each pair by the number of triplets with low(a,p) < d(a,n) < high(a,p) that it stands in.

    `high` and `low` are finite and have the shape of `positives`. Weights that come in must be 0 or 1.
    """
    limits, signs = high, positives.weight
    if low is not None:
        # The count between two limits is the count under the upper one minus that at or under the lower.
        limits = torch.cat([high, low.nextafter(high).minimum(high)], 1)
        signs = torch.cat([signs, -signs], 1)
    with full_precision(limits.device):
        per_limit, per_negative = _count_under(limits, signs, negatives.distance.detach(), negatives.weight)
    if low is not None:
        per_limit = torch.sub(*per_limit.chunk(2, 1))
    return positives.weighted(per_limit.mul_(positives.weight)), negatives.weighted(per_negative)


def _count_under(limits: Tensor, signs: Tensor, values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Row by row, sum the `weight` of values under each limit, and the `signs` of limits over each value."""
    count, cost = (_compare, limits.shape[1]) if limits.shape[1] <= MAX_LINEAR_THRESHOLDS else (_search, 2)
    rows = max(1, (CPU_BLOCK if values.is_cpu else GPU_BLOCK) // (cost * values.shape[1]))
    if rows >= len(values):
        return count(limits, signs, values, weight)
    per_limit, per_value = torch.empty_like(limits), torch.empty_like(values)
    for start in range(0, len(values), rows):
        block = slice(start, start + rows)
        per_limit[block], per_value[block] = count(limits[block], signs[block], values[block], weight[block])
    return per_limit, per_value


def _compare(limits: Tensor, signs: Tensor, values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    values = affine(weight, -MASK_VALUE, MASK_VALUE).add_(values)
    under = values.new_empty(*limits.shape, values.shape[1])  # as floats, which CPUs compare much faster
    torch.lt(values.unsqueeze(1), limits.unsqueeze(2), out=under)
    return under.sum(2), signs.unsqueeze(1).bmm(under).squeeze(1)


def _search(limits: Tensor, signs: Tensor, values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    limits, order = limits.sort(1)
    first_over = torch.searchsorted(limits, values, right=True)
    histogram = weight.new_zeros(len(limits), limits.shape[1] + 1).scatter_add_(1, first_over, weight)
    per_limit = torch.empty_like(limits).scatter_(1, order, histogram.cumsum(1))
    passed = torch.nn.functional.pad(signs.gather(1, order), (1, 0)).cumsum(1)
    return per_limit, (passed[:, -1:] - passed).gather(1, first_over).mul_(weight)
