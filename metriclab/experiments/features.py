"""What an untrained encoder gives, computed once and kept on disk.

A folder of the cache is named for everything about the encoder that shapes a feature; inside it, each
feature is filed under its image's contents and box. Files are only ever added, each in one step, so any
number of runs can share the cache.
"""

import hashlib
import uuid
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from metriclab.data.samples import Samples
from metriclab.models.embedder import Encoder
from metriclab.models.inputs import Images
from metriclab.storage import cache_dir, replacing
from metriclab.training.ranks import Rank

REVISION = 1  # raise it with any change to decoding, resizing or pooling


class FeatureCache:
    """Valid for as long as the encoder keeps the weights that it has now."""

    def __init__(self, encoder: Encoder, rank: Rank, enabled: bool = True) -> None:
        self.encoder, self.rank = encoder, rank
        self.folder = cache_dir("features", _identity(encoder, rank)) if enabled else None

    def features(self, samples: Samples, title: str) -> Tensor:
        """N × width, on the CPU."""
        assert samples.digests is not None
        keys = [f"{digest} {samples.box(row)}" for row, digest in enumerate(samples.digests)]
        known = self.rank.first_does(lambda: self._read(set(keys)))
        missing = {key: row for row, key in enumerate(keys) if key not in known}
        if missing:
            images = Images(samples.image, self.encoder.spec.preprocessing)
            new = self.rank.embed(self.encoder, images, np.array(list(missing.values())), title).cpu().numpy()
            known.update(zip(missing, new, strict=True))
            if self.folder and self.rank.is_first:
                _write(self.folder / f"{uuid.uuid4().hex}.npz", list(missing), new)
        return torch.from_numpy(np.stack([known[key] for key in keys]))

    def _read(self, wanted: set[str]) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for path in sorted(self.folder.glob("*.npz")) if self.folder else []:
            with (
                suppress(OSError, ValueError, EOFError, BadZipFile),
                np.load(path) as stored,
            ):  # then computed anew
                keys = stored["keys"].astype(str).tolist()
                if not wanted.isdisjoint(keys):
                    found |= {
                        key: row for key, row in zip(keys, stored["features"], strict=True) if key in wanted
                    }
        return found


def _write(path: Path, keys: list[str], features: np.ndarray) -> None:
    # A cache that is full, or was cleared a moment ago, is no reason to end a run.
    with suppress(OSError), replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, keys=np.array(keys, bytes), features=features)


def _identity(encoder: Encoder, rank: Rank) -> str:
    libraries = [version(name) for name in ("pillow", "timm", "torchvision")]
    digest = hashlib.sha256(repr((REVISION, encoder.spec, rank.dtype, rank.device.type, libraries)).encode())
    for value in encoder.state_dict().values():
        digest.update(value.cpu().numpy().tobytes())
    return digest.hexdigest()[:24]
