"""Distance-weighted sampling."""

from dataclasses import dataclass

from metriclab.errors import InputError
from metriclab.mining.batch import Batch
from metriclab.mining.geometry import affine
from metriclab.mining.pairs import MASK_VALUE
from metriclab.mining.selection import ChosenTriplets, Selection
from metriclab.range_checks import require_positive, require_within


@dataclass
class DistanceWeightedMiner:
    """Draws one negative for each positive pair, evenly over distances (Wu et al., 2017).

        P(n) ∝ 1 / q(max(d(a,n), cutoff)), for d(a,n) < max_distance
        q(d) = d^(D−2) · (1 − d²/4)^((D−3)/2)

    q is the density of distances on the unit sphere in D dimensions, where nearly all lie close to √2. Use it
    with `MarginLoss`, to get negatives of every difficulty. It draws from torch's global generator, and
    refuses a batch with a custom distance.

    Args:
        cutoff: Smaller distances count as this one, so that the nearest negatives do not take every draw. It
            is above 0. Defaults to 1.3.
        max_distance: Negatives this far or farther are never drawn. It is above `cutoff`, and at most 2.
            Defaults to 1.5.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.mining import Batch, DistanceWeightedMiner
        >>> batch = Batch(torch.eye(4), torch.tensor([0, 0, 1, 1]))
        >>> positives, negatives = DistanceWeightedMiner()(batch).triplets()
        >>> negatives.weight.sum(1)  # one for each of an anchor's positives
        tensor([1., 1., 1., 1.])
    """

    cutoff: float = 1.3
    max_distance: float = 1.5

    def __post_init__(self) -> None:
        require_positive("cutoff", self.cutoff)
        if require_within("max_distance", self.max_distance, 0, 2) <= self.cutoff:
            raise InputError(f"max_distance ({self.max_distance}) must be above cutoff ({self.cutoff}).")

    def __call__(self, batch: Batch) -> Selection:
        """Choose among the pairs of `batch`, and return the `Selection`."""
        if batch.distance is not None:
            raise InputError(
                "Distance-weighted sampling draws by the density of distances on the unit sphere, so it "
                "cannot use a replaced distance. Choose another miner, such as semi_hard."
            )
        positives, negatives = batch.positives, batch.negatives
        dim = batch.embeddings.shape[1]
        squared = affine(negatives.similarity.detach(), -2, 2)
        eligible = squared.clone().lt_(self.max_distance**2).mul_(negatives.weight)
        squared.clamp_(self.cutoff**2, 4 - 1e-6)
        logits = affine(eligible, MASK_VALUE, -MASK_VALUE)
        logits.sub_(affine(squared, -0.25, 1).log_(), alpha=(dim - 3) / 2)
        logits.sub_(squared.log_(), alpha=(dim - 2) / 2)
        # Each anchor is normalised alone: one close pair must not underflow the weights of all the others.
        drawn = negatives.weighted(eligible).draw(positives.weight.shape[1], logits.softmax(1))
        return ChosenTriplets(positives, drawn)
