"""Counting triplets without listing them, in B² log B time and B² memory."""

import torch
from torch import Tensor

from metriclab.mining.pairs import Pairs

# How many elements are worked on at once: what stays in a CPU's cache, or what keeps a GPU busy.
CPU_BLOCK, GPU_BLOCK = 2**18, 2**25


def count_triplets(
    positives: Pairs, negatives: Pairs, high: Tensor, low: Tensor | None = None
) -> tuple[Pairs, Pairs]:
    """Weight each pair by the number of triplets with low(a,p) < d(a,n) < high(a,p) that it stands in.

    `high` and `low` have the shape of `positives`. All weights that come in must be 0 or 1.
    """
    limits, signs = high, positives.weight
    if low is not None:
        # Between two limits means under the upper one, less at or under the lower one.
        limits = torch.cat([high, low.nextafter(high).minimum(high)], 1)
        signs = torch.cat([signs, -signs], 1)

    distance = negatives.distance.detach()
    per_limit, per_negative = torch.empty_like(limits), torch.empty_like(distance)
    rows = max(1, (CPU_BLOCK if distance.is_cpu else GPU_BLOCK) // distance.shape[1])
    for start in range(0, len(distance), rows):
        block = slice(start, start + rows)
        per_limit[block], per_negative[block] = _count_under(
            limits[block], signs[block], distance[block], negatives.weight[block]
        )
    per_positive = (per_limit * signs).view(len(high), -1, high.shape[1]).sum(1)
    return positives.weighted(per_positive), negatives.weighted(per_negative)


def _count_under(limits: Tensor, signs: Tensor, values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Row by row: the `weight` of the values under each limit, and the `signs` of the limits over each value."""
    limits, order = limits.sort(1)
    first_over = torch.searchsorted(limits, values, right=True)
    histogram = weight.new_zeros(len(limits), limits.shape[1] + 1).scatter_add_(1, first_over, weight)
    under = torch.empty_like(limits).scatter_(1, order, histogram.cumsum(1))
    passed = torch.nn.functional.pad(signs.gather(1, order), (1, 0)).cumsum(1)
    return under, (passed[:, -1:] - passed).gather(1, first_over).mul_(weight)
