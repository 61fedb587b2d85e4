"""What an untrained encoder gives, computed once and kept on disk.

A folder of the cache is named for everything about the encoder that shapes an output; inside it, each
output is filed under its image's contents and box. Files are only ever added, each in one step, so any
number of runs can share the cache.
"""

import hashlib
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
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
_FILE_BYTES = 2**29  # of tokens: no more than this waits in memory, or is lost to a stop


class FeatureCache:
    """Valid for as long as the encoder keeps the weights that it has now.

    With `tokens`, it also keeps what enters the first block that trains, and computes the features from that.
    """

    def __init__(self, encoder: Encoder, rank: Rank, enabled: bool = True, tokens: bool = False) -> None:
        self.encoder, self.rank, self.from_tokens = encoder, rank, tokens
        self.name = _identity(encoder, rank) + f"-{encoder.network.cut}" * tokens if enabled else None

    def features(self, samples: Samples, title: str) -> Tensor:
        """N × width, on the CPU."""
        inputs = (lambda: self.tokens(samples, title)) if self.from_tokens else lambda: self._images(samples)
        return torch.from_numpy(np.stack(self._outputs("features", self.encoder, inputs, samples, title)))

    def tokens(self, samples: Samples, title: str) -> Tokens:
        lower = LowerHalf(self.encoder)
        size = lower.bytes_each
        return Tokens(self._outputs("tokens", lower, lambda: self._images(samples), samples, title, size))

    def _images(self, samples: Samples) -> Images:
        return Images(samples.image, self.encoder.spec.preprocessing)

    def _outputs(
        self,
        kind: str,
        network: nn.Module,
        inputs: Callable[[], Inputs],
        samples: Samples,
        title: str,
        bytes_each: int = 0,
    ) -> list[np.ndarray]:
        assert samples.digests is not None
        folder = cache_dir(kind, self.name) if self.name and self.rank.is_first else None
        keys = [f"{digest} {samples.box(row)}" for row, digest in enumerate(samples.digests)]
        known = self.rank.first_does(lambda: _read(sorted(folder.glob("*.pt")) if folder else [], set(keys)))
        if missing := list({key: row for row, key in enumerate(keys) if key not in known}.values()):
            self.rank.first_does(lambda: _require_room(folder, bytes_each * len(missing)))
            source, parts = inputs(), np.array_split(missing, 1 + bytes_each * len(missing) // _FILE_BYTES)
            for number, rows in enumerate(parts, 1):
                place = f" ({number} of {len(parts)})" * (len(parts) > 1)
                new, names = (
                    self.rank.embed(network, source, rows, title + place).cpu(),
                    [keys[r] for r in rows],
                )
                known.update(zip(names, new.numpy(), strict=True))
                if folder:  # read back, they take no memory of their own
                    known |= _read([_write(folder, names, new)], set(names))
        return [known[key] for key in keys]


def _read(files: list[Path], wanted: set[str]) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for path in files:
        with suppress(Exception):  # damage raises errors of many kinds, and the outputs are computed anew
            stored = torch.load(path, mmap=True, weights_only=True)
            pairs = zip(stored["keys"].split("\n"), stored["outputs"].numpy(), strict=True)
            found |= {key: output for key, output in pairs if key in wanted}
    return found


def _write(folder: Path, keys: list[str], outputs: Tensor) -> Path:
    path = folder / f"{uuid.uuid4().hex}.pt"
    # A cache that is full, or was cleared a moment ago, is no reason to end a run.
    with suppress(OSError, RuntimeError), replacing(path) as scratch, scratch.open("wb") as file:
        torch.save({"keys": "\n".join(keys), "outputs": outputs}, file)
    return path


def _require_room(folder: Path | None, size: int) -> None:
    if folder and size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"data.cache_tokens needs {size / 1e9:,.1f} GB more in {folder.parent}, which has "
            f"{free / 1e9:,.1f} GB free. Point METRICLAB_CACHE elsewhere, or set data.cache_tokens=false."
        )


def _identity(encoder: Encoder, rank: Rank) -> str:
    libraries = [version(name) for name in ("pillow", "timm", "torchvision")]
    digest = hashlib.sha256(repr((REVISION, encoder.spec, rank.dtype, rank.device.type, libraries)).encode())
    for value in encoder.state_dict().values():
        digest.update(value.cpu().numpy().tobytes())
    return digest.hexdigest()[:24]
