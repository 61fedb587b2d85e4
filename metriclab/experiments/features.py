"""What an untrained encoder gives, computed once and kept on disk.

A store is named for everything about the encoder that shapes an output. In it, each output is filed under
its box and the bytes that were decoded for it.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from metriclab.cache.arrays import ArrayStore
from metriclab.data.samples import Samples
from metriclab.errors import InputError
from metriclab.models.batches import Images, Inputs, Tokens
from metriclab.models.embedder import Encoder, FrozenBlocks
from metriclab.training.distributed import Rank

REVISION = 2  # raise it with any change to decoding, resizing or pooling
AUTO_CACHE_BYTES = 4 * 10**9  # tokens up to this size are cached by default, in memory if need be
_FILE_BYTES = 2**29  # of tokens: no more than this waits in memory, or is lost to a stop
version_of = cache(version)


class FeatureCache:
    """Valid for as long as the encoder keeps the weights that it has now.

    With `tokens`, it also keeps what enters the first block that trains, and computes the features from that.
    With `size`, images have that size in place of the encoder's own.
    """

    def __init__(
        self,
        encoder: Encoder,
        rank: Rank,
        enabled: bool = True,
        tokens: bool = False,
        size: int | None = None,
    ) -> None:
        self.preprocessing = encoder.spec.preprocessing.at(size)
        spec = replace(encoder.spec, preprocessing=self.preprocessing)
        depth = encoder.network.first_trained_block if tokens else None
        name = _identity((spec, depth), encoder.state_dict().values() if enabled else (), rank)
        # For each key that the check gave, that of the bytes decoded. They differ if a photo is edited.
        self._decoded: dict[str, str] = {}
        store = ArrayStore("features", name) if enabled else None
        self._features = _Shelf(encoder, rank, store, self._decoded)
        self._tokens = None
        if tokens:
            lower = FrozenBlocks(encoder)
            fixed = (value for value in encoder.parameters() if not value.requires_grad)
            name = _identity((replace(spec, pooling="native"), depth), fixed, rank)
            store = ArrayStore("tokens", name)
            self._tokens = _Shelf(lower, rank, store, self._decoded, lower.bytes_each(size))

    def features(self, samples: Samples, part: str) -> Tensor:
        """N × width, on the CPU."""
        inputs = (lambda: self.tokens(samples, part)) if self._tokens else lambda: self._images(samples)
        return torch.from_numpy(np.stack(self._features.outputs(samples, inputs, part)))

    def tokens(self, samples: Samples, part: str) -> Tokens:
        assert self._tokens
        return Tokens(self._tokens.outputs(samples, lambda: self._images(samples), part))

    def _images(self, samples: Samples) -> Images:
        def image(row: int) -> Image:
            picture, digest = samples.image_and_digest(row)
            self._decoded[_key(samples, row)] = digest and _key(samples, row, digest)
            return picture

        return Images(image, self.preprocessing)


@dataclass
class _Shelf:
    """One network's outputs. Every rank reads the store, and the first adds to it."""

    network: nn.Module
    rank: Rank
    store: ArrayStore | None
    decoded: dict[str, str]
    bytes_each: int = 0
    known: dict[str, np.ndarray] = field(default_factory=dict)

    def outputs(self, samples: Samples, inputs: Callable[[], Inputs], part: str) -> list[np.ndarray]:
        keys = [_key(samples, row) for row in range(len(samples))]
        if self.store:
            self.known |= self.store.read(set(keys) - self.known.keys())
        lacking = {key: row for row, key in enumerate(keys) if key not in self.known}
        if missing := sorted(set().union(*self.rank.all_gather(set(lacking.values())))):
            size, source = self.bytes_each * len(missing), inputs()
            stores = self.rank.on_rank_zero(lambda: bool(lacking) and self._has_room(size))
            pieces = np.array_split(missing, 1 + size // _FILE_BYTES)
            for number, rows in enumerate(pieces, 1):
                count = f" ({number} of {len(pieces)})" if len(pieces) > 1 else ""
                title = f"Embedding {part} images, untrained{count}"
                new = self.rank.embed(self.network, source, rows, title)
                self._keep([keys[row] for row in rows], new.cpu().numpy(), stores)
        return [self.known[key] for key in keys]

    def _keep(self, keys: list[str], outputs: np.ndarray, stores: bool) -> None:
        for edited in self.rank.all_gather({old: new for old, new in self.decoded.items() if old != new}):
            self.decoded.update(edited)
        self.known.update(zip(keys, outputs, strict=True))
        if self.store and stores and self.rank.is_global_zero:
            filed = [self.decoded.get(key, key) for key in keys]  # nothing is ever looked up under ""
            stored = self.store.add(filed, outputs)
            self.known.update((key, stored[new]) for key, new in zip(keys, filed, strict=True) if new)

    def _has_room(self, size: int) -> bool:
        if not self.store:
            return False
        free = self.store.free_bytes()
        if size > max(free, AUTO_CACHE_BYTES):
            raise InputError(
                f"data.cache_tokens needs {size / 1e9:,.1f} GB more in {self.store.folder.parent}, which has "
                f"{free / 1e9:,.1f} GB free. Point METRICLAB_CACHE elsewhere, or set data.cache_tokens=false "
                "in a new run_dir."
            )
        return size > AUTO_CACHE_BYTES or free > 2 * size  # a cache that nobody asked for fills no disk


def _key(samples: Samples, row: int, digest: str = "") -> str:
    assert samples.digests is not None
    return f"{digest or samples.digests[row]} {samples.box(row)}"


def _identity(settings: object, weights: Iterable[Tensor], rank: Rank) -> str:
    libraries = [version_of(name) for name in ("pillow", "timm", "torchvision")]
    digest = hashlib.sha256(repr((REVISION, settings, rank.dtype, rank.device.type, libraries)).encode())
    for value in weights:
        digest.update(value.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:24]
