"""A model's inputs by row, and the one loop that embeds them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from threading import RLock
from typing import Any, Protocol

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from metriclab.data.transforms import Augmentation, Preprocessing, reduce_large
from metriclab.errors import InputError
from metriclab.models.fast_convolutions import fast_convolutions_for
from metriclab.models.seeding import generators_restored, seed_generators

# On a CPU, batches this small keep the activations in cache.
_BATCH_PIXELS, _BATCH_TOKENS = 6 * 224**2, 1536
_CUDNN_SETTINGS = RLock()  # they hold for the whole process


class Inputs(Protocol):
    """A source of model inputs that loads a whole batch by row indices."""

    def load(self, rows: np.ndarray, seeds: Sequence[Sequence[int]] | None = None) -> Tensor:
        """The rows as evaluation sees them or, given a seed for each, as training does."""


@dataclass(frozen=True)
class Vectors:
    """Inputs that are N × D vectors in memory, such as cached features."""

    vectors: Tensor

    def load(self, rows: np.ndarray, seeds: Sequence[Sequence[int]] | None = None) -> Tensor:
        return self.vectors[torch.from_numpy(rows)]


@dataclass(frozen=True)
class Tokens:
    """What the frozen blocks of a transformer gave for each image: T × C each, most likely on disk."""

    tokens: Sequence[np.ndarray]

    def load(self, rows: np.ndarray, seeds: Sequence[Sequence[int]] | None = None) -> Tensor:
        return torch.from_numpy(np.stack([self.tokens[row] for row in rows]))

    @property
    def cpu_batch_size(self) -> int:
        return _BATCH_TOKENS // len(self.tokens[0])


@dataclass(frozen=True)
class Images:
    """Loads N × 3 × H × W bytes, channels last in memory."""

    image: Callable[[int], Image]
    preprocessing: Preprocessing
    augmentation: Augmentation | None = None
    transform: Callable[[Image], Any] | None = None  # a custom one, which comes before the augmentation

    def load(self, rows: np.ndarray, seeds: Sequence[Sequence[int]] | None = None) -> Tensor:
        if seeds is None or not (self.augmentation or self.transform):
            with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # Pillow releases the GIL
                each = threads.map if torch.get_num_threads() > 1 else map
                pixels = list(each(lambda row: self.preprocessing(self.image(row)), rows))
        else:
            with generators_restored() if self.transform else nullcontext():
                pixels = [
                    self._augmented(self.image(row), seed) for row, seed in zip(rows, seeds, strict=True)
                ]
        return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)

    def _augmented(self, image: Image, seed: Sequence[int]) -> np.ndarray:
        if self.transform:
            seed_generators(seed)
            image = _as_image(
                self.transform(reduce_large(image, self.preprocessing.size, self.preprocessing.revision))
            )
        if self.augmentation is None:
            return self.preprocessing(image)
        return self.augmentation(image, self.preprocessing, np.random.default_rng(seed))

    @property
    def cpu_batch_size(self) -> int:
        return _BATCH_PIXELS // self.preprocessing.size**2


def _as_image(transformed: Any) -> Image:
    from torchvision.transforms.v2.functional import to_pil_image

    if isinstance(transformed, Tensor) and transformed.is_floating_point():
        if not -1e-3 <= transformed.min() <= transformed.max() <= 1.001:
            raise InputError(
                "data.transform must leave pixels in 0..1. Take Normalize out: the model does that."
            )
        transformed = (255 * transformed).round().to(torch.uint8)
    return transformed if isinstance(transformed, Image) else to_pil_image(transformed)


def batch_size_for(inputs: Inputs, device: torch.device) -> int:
    """How many of the inputs to embed at a time."""
    return 4096 if isinstance(inputs, Vectors) else 32 if device.type == "cpu" else 256


@torch.no_grad()
def infer(network: nn.Module, batch: Tensor, dtype: torch.dtype) -> Tensor:
    """One forward pass in evaluation mode, which leaves the network's mode as it was."""
    # Autocast's cache would hand these gradient-free copies of the weights to the training pass.
    cast = torch.autocast(batch.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
    with _evaluating(network), cast, _without_tf32() if batch.is_cuda else nullcontext():
        return network(batch)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Keep CUDA's float32 convolutions from rounding to TF32. `cudnn.flags` would reset other settings."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with _CUDNN_SETTINGS:
        before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
        try:
            yield
        finally:
            convolutions.fp32_precision = before


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    # Changing the mode visits every layer, which would slow a single query. Layers that were frozen stay so.
    training = [part for part in network.modules() if part.training] if network.training else []
    if training:
        network.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True


def embed(
    network: nn.Module,
    inputs: Inputs,
    rows: np.ndarray,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    progress: Callable[[int, int], None] | None = None,
) -> Tensor:
    """The network's output for one or more rows, on `device`."""
    batches = _embed_sequentially(network, inputs, rows, device, dtype)
    # A custom network may not be thread-safe, and may not accept other memory layouts.
    built_in = all(getattr(part, "is_built_in", True) for part in network.modules())
    if built_in and isinstance(inputs, Images | Tokens) and device.type == "cpu":
        size = min(max(inputs.cpu_batch_size, 2), 64)
        if len(rows) >= 2 * size * torch.get_num_threads():
            batches = _embed_in_threads(network, inputs, rows, size, dtype)
    done = 0
    with _evaluating(network), closing(batches):
        for batch in batches:
            if not done:  # small results kept between large activations would fragment the heap
                outputs = batch.new_empty(len(rows), *batch.shape[1:])
            outputs[done : done + len(batch)] = batch
            done += len(batch)
            if progress:
                progress(done, len(rows))
    return outputs


def _embed_sequentially(
    network: nn.Module, inputs: Inputs, rows: np.ndarray, device: torch.device, dtype: torch.dtype
) -> Generator[Tensor, None, None]:
    size = batch_size_for(inputs, device)
    for start in range(0, len(rows), size):
        batch = inputs.load(rows[start : start + size])
        yield infer(network, batch.to(device, non_blocking=device.type == "cuda"), dtype)


def _embed_in_threads(
    network: nn.Module, inputs: Inputs, rows: np.ndarray, size: int, dtype: torch.dtype
) -> Generator[Tensor, None, None]:
    """Each thread takes whole batches from file to output, so no core waits for another or for Pillow."""
    threads = torch.get_num_threads()

    def work(part: np.ndarray) -> Tensor:
        batch = inputs.load(part)
        with fast_convolutions:
            return infer(network, batch, dtype)

    pool = ThreadPoolExecutor(threads, initializer=_use_one_thread)
    try:
        fast_convolutions = fast_convolutions_for(network, inputs.load(rows[:1]), len(rows), dtype)
        # The number of batches is a multiple of the number of threads, so that all finish together.
        yield from pool.map(work, np.array_split(rows, -(-len(rows) // (size * threads)) * threads))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # a worker's choice is also the default for threads yet to start


def _use_one_thread() -> None:
    torch.get_num_threads()  # a thread's first use sets its count to the default, so let that happen first
    torch.set_num_threads(1)
