"""A backbone's name stands for its untrained model, which is built once and kept in the cache."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from metriclab import __version__
from metriclab.cache.files import unless_unwritable
from metriclab.cache.folders import cache_dir
from metriclab.choices import BUILT_IN
from metriclab.errors import InputError
from metriclab.runs.archive import Archive, as_array, write_archive
from metriclab.runs.stored import StoredModel

_KEY, _FORMAT = "metriclab.model", 2


def cached_file(key: str, suffix: str) -> Path:
    """The place in the cache for what was made from the model that `key` stands for."""
    digest = hashlib.sha256(key.encode()).hexdigest()
    return cache_dir("models", digest[:24]) / f"{digest[:32]}.{suffix}"


def pretrained_model(name: str) -> StoredModel:
    """The model of a run with `backbone=name` before it trains: pooled features, scaled to length 1."""
    import yaml

    files = (BUILT_IN / f"backbone/{each}.yaml" for each in ("_options", name))
    options, own = (yaml.safe_load(file.read_bytes()) for file in files)
    settings = {key: (options | own)[key] for key in ("library", "name", "pretrained")}
    path = cached_file(json.dumps([settings, __version__]), "model")
    with suppress(InputError, OSError):
        (archive := Archive(path, _KEY, _FORMAT)).verify_all()
        return StoredModel.inside(archive)
    contents = _built(settings)
    with unless_unwritable():
        write_archive(
            path, _KEY, {"format": _FORMAT}, {key: as_array(each) for key, each in contents.items()}
        )
    return StoredModel(path, contents.__getitem__)


def _built(settings: dict[str, Any]) -> dict[str, bytes | memoryview]:
    import torch

    from metriclab.models.backbone import Backbone
    from metriclab.models.embedder import Embedder, Head
    from metriclab.runs.lineage import Lineage
    from metriclab.runs.model import save_model

    backbone = Backbone(**settings)
    with TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = backbone.encoder("native", min(backbone.input_config.size, 224), "squash")
        save_model(Embedder(encoder, Head(encoder.width, None)), Path(folder), Lineage())
        return StoredModel.at(Path(folder)).files()
