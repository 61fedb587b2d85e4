"""A model's inputs by row, and the one loop that embeds them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from metriclab.data.transforms import Augmentation, Preprocessing


class Inputs(Protocol):
    def load(self, rows: np.ndarray, seeds: Sequence[Sequence[int]] | None = None) -> Tensor:
        """The rows as evaluation sees them or, given a seed for each, as training does."""


@dataclass(frozen=True)
class Vectors:
    vectors: Tensor

    def load(self, rows: np.ndarray, seeds: Sequence[Sequence[int]] | None = None) -> Tensor:
        return self.vectors[torch.from_numpy(rows)]


@dataclass(frozen=True)
class Images:
    """Loads N × 3 × H × W bytes, channels last in memory."""

    image: Callable[[int], Image]
    preprocessing: Preprocessing
    augmentation: Augmentation | None = None

    def load(self, rows: np.ndarray, seeds: Sequence[Sequence[int]] | None = None) -> Tensor:
        if seeds is None or self.augmentation is None:
            with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # Pillow releases the GIL
                pixels = list(threads.map(lambda row: self.preprocessing(self.image(row)), rows))
        else:
            pixels = [
                self.augmentation(self.image(row), self.preprocessing, np.random.default_rng(seed))
                for row, seed in zip(rows, seeds, strict=True)
            ]
        return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)


@torch.no_grad()
def infer(network: nn.Module, batch: Tensor, dtype: torch.dtype) -> Tensor:
    """One forward pass in evaluation mode, which leaves the network's mode as it was."""
    was_training = network.training
    try:
        # Autocast's cache would hand these gradient-free copies of the weights to the training pass.
        with torch.autocast(batch.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            return network.eval()(batch)
    finally:
        network.train(was_training)


def embed(
    network: nn.Module,
    inputs: Inputs,
    rows: np.ndarray,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    progress: Callable[[int, int], None] | None = None,
) -> Tensor:
    """The network's output for one or more rows, on `device`."""
    # On a CPU, small batches keep the activations in cache.
    size = 4096 if isinstance(inputs, Vectors) else 32 if device.type == "cpu" else 256
    outputs = []
    for start in range(0, len(rows), size):
        batch = inputs.load(rows[start : start + size])
        outputs.append(infer(network, batch.to(device, non_blocking=True), dtype))
        if progress:
            progress(start + len(batch), len(rows))
    return torch.cat(outputs)
