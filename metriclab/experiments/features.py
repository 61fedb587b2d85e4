"""What an untrained encoder gives, computed once and kept on disk.

A folder of the cache is named for everything about the encoder that shapes an output; inside it, each
output is filed under its image's contents and box. Files are only ever added, each in one step, so any
number of runs can share the cache.
"""

import hashlib
import shutil
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from metriclab.data.samples import Samples
from metriclab.errors import InputError
from metriclab.models.embedder import Encoder, LowerHalf
from metriclab.models.inputs import Images, Inputs, Tokens
from metriclab.storage import cache_dir, replacing
from metriclab.training.ranks import Rank

REVISION = 2  # raise it with any change to decoding, resizing or pooling
MODEST_BYTES = 4 * 10**9  # of tokens: so many are cached unasked, and can stay in memory if need be
_FILE_BYTES = 2**29  # of tokens: no more than this waits in memory, or is lost to a stop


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
        cut = encoder.network.cut if tokens else None
        name = _identity((spec, cut), encoder.state_dict().values(), rank)
        self._features = _Shelf(encoder, rank, cache_dir("features", name) if enabled else None)
        self._tokens = None
        if tokens:
            lower = LowerHalf(encoder)
            fixed = (value for value in encoder.parameters() if not value.requires_grad)
            name = _identity((replace(spec, pooling="native"), cut), fixed, rank)
            self._tokens = _Shelf(lower, rank, cache_dir("tokens", name), lower.bytes_each(size))

    def features(self, samples: Samples, part: str) -> Tensor:
        """N × width, on the CPU."""
        inputs = (lambda: self.tokens(samples, part)) if self._tokens else lambda: self._images(samples)
        return torch.from_numpy(np.stack(self._features.outputs(samples, inputs, part)))

    def tokens(self, samples: Samples, part: str) -> Tokens:
        assert self._tokens
        return Tokens(self._tokens.outputs(samples, lambda: self._images(samples), part))

    def _images(self, samples: Samples) -> Images:
        return Images(samples.image, self.preprocessing)


class _Shelf:
    """One network's outputs. Every rank maps the folder's files, and the first adds to them."""

    def __init__(self, network: nn.Module, rank: Rank, folder: Path | None, bytes_each: int = 0) -> None:
        self.network, self.rank, self.folder, self.bytes_each = network, rank, folder, bytes_each
        self.known: dict[str, np.ndarray] = {}

    def outputs(self, samples: Samples, inputs: Callable[[], Inputs], part: str) -> list[np.ndarray]:
        assert samples.digests is not None
        keys = [f"{digest} {samples.box(row)}" for row, digest in enumerate(samples.digests)]
        if self.folder and (wanted := set(keys) - self.known.keys()):
            self._read(sorted(self.folder.glob("*.pt")), wanted)
        lacking = {key: row for row, key in enumerate(keys) if key not in self.known}
        if missing := sorted(set().union(*self.rank.everyone(set(lacking.values())))):
            size, source = self.bytes_each * len(missing), inputs()
            stores = (
                self.rank.first_does(lambda: bool(lacking) and self._has_room(size)) and self.rank.is_first
            )
            pieces = np.array_split(missing, 1 + size // _FILE_BYTES)
            for number, rows in enumerate(pieces, 1):
                title = f"Embedding {part} images, untrained" + f" ({number} of {len(pieces)})" * (
                    len(pieces) > 1
                )
                new, names = (
                    self.rank.embed(self.network, source, rows, title).cpu(),
                    [keys[row] for row in rows],
                )
                self.known.update(zip(names, new.numpy(), strict=True))
                if stores:  # read back, they take no memory of their own
                    self._read([self._write(names, new)], set(names))
        return [self.known[key] for key in keys]

    def _read(self, files: list[Path], wanted: set[str]) -> None:
        for path in files:
            with suppress(Exception):  # damage raises errors of many kinds, and the outputs are computed anew
                stored = torch.load(path, mmap=True, weights_only=True)
                pairs = zip(stored["keys"].split("\n"), stored["outputs"].numpy(), strict=True)
                self.known |= {key: output for key, output in pairs if key in wanted}

    def _write(self, keys: list[str], outputs: Tensor) -> Path:
        assert self.folder
        path = self.folder / f"{uuid.uuid4().hex}.pt"
        # A cache that is full, or was cleared a moment ago, is no reason to end a run.
        with suppress(OSError, RuntimeError), replacing(path) as scratch, scratch.open("wb") as file:
            torch.save({"keys": "\n".join(keys), "outputs": outputs}, file)
        return path

    def _has_room(self, size: int) -> bool:
        free = shutil.disk_usage(cache_dir()).free if self.folder else 0
        if size > max(free, MODEST_BYTES):
            raise InputError(
                f"data.cache_tokens needs {size / 1e9:,.1f} GB more in {cache_dir()}, which has "
                f"{free / 1e9:,.1f} GB free. Point METRICLAB_CACHE elsewhere, or set data.cache_tokens=false "
                "in a new run_dir."
            )
        return free > (
            2 * size if size <= MODEST_BYTES else size
        )  # a cache that nobody asked for fills no disk


def _identity(settings: object, weights: Iterable[Tensor], rank: Rank) -> str:
    libraries = [version(name) for name in ("pillow", "timm", "torchvision")]
    digest = hashlib.sha256(repr((REVISION, settings, rank.dtype, rank.device.type, libraries)).encode())
    for value in weights:
        digest.update(value.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:24]
