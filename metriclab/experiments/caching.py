"""From a model and its data to the part of the model that trains, and the inputs that this part takes."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import Tensor, nn

from metriclab.experiments.experiment import Experiment
from metriclab.experiments.features import FeatureCache
from metriclab.models.batches import Images, Inputs, Vectors
from metriclab.models.embedder import Embedder
from metriclab.training.distributed import Rank
from metriclab.training.health import require_usable_start


@dataclass(frozen=True)
class Cached:
    """What is fixed is computed once. Ask for `features` and `inputs` before training."""

    experiment: Experiment
    rank: Rank

    @cached_property
    def network(self) -> Embedder:
        """The part of the model that `inputs` go into."""
        model = self.experiment.model
        return Embedder(None, model.head) if self.experiment.resolved.cache_features else model

    def inputs(self, part: str) -> Inputs:
        """Features, tokens, or else what the whole model takes."""
        data, settings = self.experiment.data, self.experiment.settings.data
        samples, cache = data.parts[part], self._caches.get(part)
        if self.experiment.resolved.cache_features:
            return Vectors(self.features(part))
        if cache is None:
            return data.inputs(samples)
        if self.experiment.resolved.cache_tokens:
            return cache.tokens(samples, part)
        return Images(
            samples.image,
            cache.preprocessing,
            augmentation=settings.augmentation,
            transform=settings.transform,
        )

    def features(self, part: str, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """What the backbone, as it came, gives for some rows: N × width, on the CPU."""
        samples = self.experiment.data.parts[part].take(rows)
        if cache := self._caches.get(part):
            return require_usable_start(cache.features(samples, part))
        encoder, inputs = self.experiment.model.encoder or nn.Flatten(), self.experiment.data.inputs(samples)
        return require_usable_start(self.rank.embed(encoder, inputs, np.arange(len(samples))).float().cpu())

    @cached_property
    def _caches(self) -> dict[str, FeatureCache]:
        """For photos, each part's cache. No key describes the user's own code, so that stays off disk."""
        experiment, encoder = self.experiment, self.experiment.model.encoder
        if not (experiment.data.source.image_size and encoder):
            return {}
        on_disk, tokens = experiment.settings.data.cache_features, experiment.resolved.cache_tokens
        cache = partial(FeatureCache, encoder, self.rank, on_disk and encoder.is_built_in, tokens)
        caches = dict.fromkeys(experiment.data.parts, cache())
        return caches | {"train": cache(experiment.train_size)} if experiment.train_size else caches
