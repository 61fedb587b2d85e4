"""Folders, tables and .npz files, read and embedded as a model's run would. A search needs none of this."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from metriclab.console import progress_bar
from metriclab.data.catch_all import set_aside
from metriclab.data.check import check_samples
from metriclab.data.duplicates import content_hashes, merged_groups
from metriclab.data.npz import read_npz
from metriclab.data.readers.glyphs import read_glyphs
from metriclab.data.readers.images import READERS, call_reader, read_images, settings_for
from metriclab.data.readers.vectors import read_vectors
from metriclab.data.samples import Samples
from metriclab.errors import InputError
from metriclab.paths import is_npz
from metriclab.runs.folder import RunFolder
from metriclab.serving.embeddings import Embeddings
from metriclab.serving.model import Model, unusable


def read_collection(
    model: Model, source: str | Path | Samples, data: str | None, settings: dict[str, Any]
) -> Samples:
    aside = settings.pop("set_aside", None)
    if not isinstance(source, Samples):
        if not (is_npz(source) or model.takes_photos):
            raise model.wrong_inputs()
        source = (
            read_vectors(source)
            if is_npz(source)
            else read_images(source, model.data_settings, data, **settings)
        )
    if source.vectors is None and not model.takes_photos:
        raise model.wrong_inputs()
    if source.vectors is not None and model.takes_photos:
        raise InputError("This model takes images, and that file holds vectors. Give a folder or a CSV.")
    if aside is None:  # the run's labels, which other data need not have
        aside = [name for name in model.data_settings.get("set_aside") or () if str(name) in source.labels]
    return set_aside(source, aside)


def embed_collection(model: Model, source: str | Path | Samples, skip_broken: bool) -> Embeddings:
    samples = source if isinstance(source, Samples) else model.read(source)
    file = None if isinstance(source, Samples) else Path(source).expanduser().absolute()
    broken: dict[int, str] = {}
    if samples.vectors is not None:
        vectors, paths = model.embed(samples.vectors), samples.paths
    else:
        vectors, broken = model.embed_rows(samples.image, np.arange(len(samples)), skip_broken)
        if len(broken) == len(samples):
            raise unusable("None of the images can be used:", list(broken.values()))
        rows = np.delete(np.arange(len(samples)), list(broken))
        vectors, samples = vectors[rows], samples.take(rows)
        paths = np.array([os.path.join(samples.root, path) for path in samples.paths.tolist()])  # noqa: PTH118
    labels, skipped = samples.labels, tuple(broken.values())
    return Embeddings(
        vectors,
        labels,
        paths,
        model.fingerprint,
        _groups(samples),
        samples.splits,
        skipped,
        file,
        samples.cameras,
    )


def held_out_photos(model: Model) -> dict[str, Samples]:
    """The "val" and "test" photos of the model's run, if a built-in reader still finds its data."""
    run = RunFolder(model.stored.place)
    files = {part: file for part in ("val", "test") if (file := run.embeddings_file(part)).is_file()}
    config = run.config() if files and run.configured else {}
    kind, data = config.get("choices", {}).get("data"), config.get("data", {}) | {"download": False}
    if not (reader := (READERS | {"glyphs": read_glyphs}).get(kind)):
        return {}
    # A relative root was typed in some folder, most likely this one or one above the run.
    root = Path(data.get("root") or "").expanduser()
    root = next(filter(Path.exists, (folder / root for folder in (Path(), *run.path.parents))), root)
    with suppress(InputError, OSError):
        samples, parts = call_reader(reader, settings_for(reader, data | {"root": root})), {}
        for part, file in files.items():
            rows = read_npz(file, ("paths", "labels"))
            parts[part] = samples.take(
                np.isin(samples.paths, rows["paths"]) & np.isin(samples.labels, rows["labels"])
            )
        return {part: photos for part, photos in parts.items() if len(photos)}
    return {}


def _groups(samples: Samples) -> np.ndarray | None:
    """The groups, with each photo's copies in one. Their names also hold beside another file's groups."""
    if samples.benchmark:
        return samples.groups
    with progress_bar("Finding copies" if len(samples) > 100 else None) as progress:
        check = check_samples(samples, progress=progress)
    if (merged := merged_groups(check.samples)) is None or merged is samples.groups:
        return merged
    own = np.full(len(samples), "") if samples.groups is None else samples.groups
    names = {
        group: f"copies {value:016x}"
        for group, value in zip(merged, content_hashes(check.samples), strict=True)
        if group
    }
    names |= {group: name for group, name in zip(merged, own, strict=True) if name}
    return np.array([names.get(group, "") for group in merged])
