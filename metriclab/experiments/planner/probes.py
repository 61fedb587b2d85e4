"""Cheap looks at an untrained backbone, on a few hundred photos of training and validation classes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from metriclab.console import progress_bar
from metriclab.data.samples import Samples, balanced_subset, factorize
from metriclab.data.splits import Splits
from metriclab.errors import InputError
from metriclab.evaluation import evaluate
from metriclab.experiments.planner.clock import timed
from metriclab.experiments.planner.recipes import PROBE_SIZE, Candidate
from metriclab.models.backbone import blocks_of
from metriclab.models.batches import Images, embed
from metriclab.models.embedder import Encoder
from metriclab.models.heads import WhiteningHead
from metriclab.training.distributed import Rank

_PER_CLASS = 6


@dataclass(frozen=True)
class Probes:
    """A score is the MAP@R, in %, of half of the classes under a whitening fitted to the other half."""

    samples: Samples
    rank: Rank

    @classmethod
    def of(cls, splits: Splits, count: int, rank: Rank) -> "Probes":
        rows = np.sort(
            np.concatenate([splits.rows[part] for part in ("train", "val") if part in splits.rows])
        )
        labels = factorize(splits.samples.labels[rows])[1]
        if (paired := np.bincount(labels)[labels] > 1).any():
            rows, labels = rows[paired], labels[paired]
        return cls(splits.samples.take(rows[balanced_subset(labels, count, _PER_CLASS)]), rank)

    def decode_seconds(self, encoder: Encoder) -> float:
        rows = np.arange(len(self.samples))[:: max(1, len(self.samples) // 24)]
        images = Images(self.samples.image, encoder.spec.preprocessing)
        return min(timed(partial(images.load, rows))[1] for _ in range(2)) / len(rows)

    def look_at(self, name: str, encoder: Encoder, pretrained: bool) -> tuple[Candidate, float | None]:
        """The candidate and, for a transformer, the score of its middle over that of its end."""
        body: Any = encoder.network.body
        if not (pretrained and encoder.network.first_trained_block is not None):
            few, size = replace(self, samples=self.samples.take(slice(64))), encoder.spec.preprocessing.size
            seconds = min(few._features(encoder, size)[1] for _ in range(2))  # a first pass is slow
            return Candidate(name, seconds * (PROBE_SIZE / size) ** 2), None
        depth = len(blocks_of(body))
        encoder.network.first_trained_block = 2 * depth // 3
        both, seconds = self._features(encoder, PROBE_SIZE, _MiddleAndEnd(encoder))
        middle, end = self._score(both[:, : -encoder.width]), self._score(both[:, -encoder.width :])
        shape = both.shape[1] - encoder.width, depth, body.patch_embed.patch_size[0], body.num_prefix_tokens
        return Candidate(name, seconds, end, *shape), middle / end if end else None

    def score_at(self, encoder: Encoder, size: int, mirror: bool = False) -> float:
        """With `mirror`, every other photo is flipped."""
        return self._score(self._features(encoder, size, mirror=mirror)[0])

    def _features(
        self, encoder: Encoder, size: int, around: nn.Module | None = None, mirror: bool = False
    ) -> tuple[Tensor, float]:
        """What the encoder, or a module `around` it, gives: N × width. Also the seconds for each photo."""

        def image(row: int) -> Image.Image:
            return ImageOps.mirror(self.samples.image(row)) if mirror and row % 2 else self.samples.image(row)

        images = Images(image, encoder.spec.preprocessing.at(size))
        device, dtype, rows = self.rank.device, self.rank.dtype, np.arange(len(self.samples))
        network = (around or encoder).to(device)
        with progress_bar("Probing") as show:
            for _ in range(1 if device.type == "cpu" else 2):  # a GPU's first pass mostly loads its kernels
                features, seconds = timed(lambda: embed(network, images, rows, device, dtype, show).cpu())
        return features.float(), seconds / len(rows)

    def _score(self, features: Tensor) -> float:
        labels, kind, scores = factorize(self.samples.labels)[1], WhiteningHead(), []
        for fitted in (labels % 2 == 0, labels % 2 == 1) if labels.max() >= 3 else ():
            head, scored = kind.create(features.shape[1]), self.samples.take(np.flatnonzero(~fitted))
            head.load_state_dict(
                next(kind.initial_states(head, features[fitted], torch.tensor(labels[fitted])))[1]
            )
            try:
                with torch.no_grad():
                    scores.append(evaluate(head(features[~fitted]), scored.labels, groups=scored.groups))
            except InputError:  # no photo has a match, or all look alike: the run itself says so
                return 0.0
        return 100 * sum(score["map@r"] for score in scores) / 2


class _MiddleAndEnd(nn.Module):
    """The mean of the patch tokens after a transformer's early blocks, beside the network's own features."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.encoder.network.early_blocks(self.encoder.normalised(images)).float()
        patches = tokens[:, self.encoder.network.body.num_prefix_tokens :]
        middle = nn.functional.layer_norm(patches, patches.shape[-1:]).mean(1)
        return torch.cat([middle, self.encoder(tokens)], 1)
