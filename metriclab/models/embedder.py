"""The model: an encoder that gives pooled features, and a head that projects them."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError
from metriclab.models.fast_convolutions import fast_convolutions_for
from metriclab.models.networks import NETWORKS, Library, Network
from metriclab.models.pooling import Pooling, create_pooling, max_abs


@dataclass(frozen=True)
class EncoderSpec:
    """All that it takes to build an encoder again, apart from its weights."""

    library: Library
    name: str
    pooling: Pooling
    preprocessing: Preprocessing
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Encoder(nn.Module):
    """Images (N × 3 × H × W, uint8 or floats in 0..1) to pooled features (N × width, float32).

    A custom `network` takes the place of the one that `spec` names.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec, pretrained: bool = False, network: Network | None = None) -> None:
        super().__init__()
        self.spec, self.is_built_in = spec, network is None
        self.frozen_modules: set[str] = set()  # names in the network; they stay in evaluation mode
        size = spec.preprocessing.size
        if network is None:
            network = NETWORKS[spec.library](spec.name, size, spec.pooling != "native", pretrained)
            network.to(memory_format=torch.channels_last)
        self.network = network
        self.register_buffer("mean", torch.tensor(spec.mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(1, 3, 1, 1), persistent=False)
        self._fast_convolutions: AbstractContextManager | None = None
        self._add_pooling(spec.pooling, self.eval().probe(size, "data.image_size"))

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.features(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            return self.pooling(features.float())

    def features(self, inputs: Tensor) -> Tensor:
        """Before the pooling. In place of images, it also takes the tokens of its `FrozenBlocks`."""
        if inputs.ndim == 3:
            return self.network.late_blocks(inputs)
        images, trains = self.normalised(inputs), self.training and torch.is_grad_enabled()
        if (
            trains
            and self._fast_convolutions is None
            and self.is_built_in
            and not torch.is_autocast_enabled("cpu")
        ):
            self._fast_convolutions = fast_convolutions_for(
                self.network, images[:1], len(images), images.dtype, training=True
            )
        with (
            self._fast_convolutions if trains and self._fast_convolutions and images.is_cpu else nullcontext()
        ):
            return self.network(images)

    def _add_pooling(self, pooling: Pooling, features: Tensor) -> None:
        self.pooling = create_pooling(pooling, features.shape[-1])
        self.width: int = self.pooling(features).shape[1]

    @torch.no_grad()
    def probe(self, size: int, setting: str) -> Tensor:
        """The network's output for a blank image. Refuses a size that it cannot take."""
        try:
            return self.network(self.mean.new_zeros(1, 3, size, size))
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"{self.spec.name} cannot take {size} px images ({error}). Set {setting}."
            ) from error

    def normalised(self, images: Tensor) -> Tensor:
        return ((images if images.is_floating_point() else images / 255) - self.mean) / self.std

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name, part in self.network.named_modules():
            part.training &= name not in self.frozen_modules
        return self


class FrozenBlocks(nn.Module):
    """Images to the tokens that enter a transformer's first trained block: N × T × C, in float16."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.training = encoder, encoder.training

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder.network.early_blocks(self.encoder.normalised(images)).half()

    @torch.no_grad()
    def bytes_each(self, size: int | None = None) -> int:
        size = self.encoder.spec.preprocessing.at(size).size
        return self(self.encoder.mean.expand(1, 3, size, size)).nbytes


class Head(nn.Module):
    """Features (N × width) to unit embeddings (N × dim), in float32. With no `dim` it only normalises."""

    def __init__(self, width: int, dim: int | None) -> None:
        super().__init__()
        self.width, self.dim = width, dim or width
        self.projection = nn.Linear(width, dim) if dim else None

    def forward(self, features: Tensor) -> Tensor:
        # Unit features make one learning rate right for backbones of any output scale.
        features = normalize(features.float() / max_abs(features, dim=1), dim=1)
        return features if self.projection is None else normalize(self.projection(features), dim=1)


class Embedder(nn.Module):
    """Images to unit embeddings; with no encoder, vectors to unit embeddings."""

    def __init__(self, encoder: Encoder | None, head: Head) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs if self.encoder is None else self.encoder(inputs)
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features)
