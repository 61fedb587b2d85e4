"""From the `data` settings to checked, split samples."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

from metriclab.console import progress_bar
from metriclab.data.catch_all import catch_all_labels, set_aside
from metriclab.data.check import Check, check_samples
from metriclab.data.duplicates import hashes
from metriclab.data.file_scan import Progress
from metriclab.data.holdout import HoldOut
from metriclab.data.samples import Samples, balanced_subset, factorize
from metriclab.data.splits import PARTS, Splits, split_samples
from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError
from metriclab.experiments.components import build
from metriclab.experiments.resolve import image_size
from metriclab.experiments.settings import Settings
from metriclab.models.batches import Images, Inputs, Vectors
from metriclab.models.datasets import Items, groups_of, labels_of
from metriclab.runs.folder import RunFolder
from metriclab.runs.lineage import Lineage
from metriclab.runs.migrations import Format1HoldOut, keeps_format1_split
from metriclab.runs.model import lineage_of
from metriclab.training.datamodule import MetricDataModule


@dataclass(frozen=True)
class Source:
    """All the rows, checked. For a torch data set, each one's path is its number in `dataset`."""

    check: Check
    pictures: np.ndarray  # a hash of each row's contents
    image_size: int | None = None  # if the rows are photos
    dataset: Dataset | None = None


@dataclass(frozen=True)
class Data:
    """The rows of a run, split into its parts."""

    source: Source
    splits: Splits
    parts: dict[str, Samples]  # as `splits`, less the training rows that a sample leaves out
    lineage: Lineage
    notes: list[str]

    def inputs(self, samples: Samples, preprocessing: Preprocessing | None = None) -> Inputs:
        """What the model takes for some of the samples."""
        if self.source.dataset is not None:
            return Items(Subset(self.source.dataset, samples.paths.astype(int).tolist()))
        if preprocessing is None:
            return Vectors(torch.tensor(samples.vectors, dtype=torch.float32))
        return Images(samples.image, preprocessing)


def read(settings: Settings, watch: Progress = lambda done, total: None) -> Source:
    """`watch` is told how far the check of the photos has come."""
    found, backbone = build(settings.reader, "data"), settings.backbone
    if not isinstance(found, Samples):
        return _from_datasets(found, settings)
    samples = set_aside(found, settings.data.set_aside)
    if samples.vectors is None and backbone is None:
        raise InputError("Images need a backbone: backbone=none is only for data=vectors.")
    pools = settings.head and settings.head.pooling != "native"
    if samples.vectors is not None and ((backbone and backbone.takes_images) or pools):
        raise InputError("data=vectors takes no backbone but one of your own, and no pooling.")
    if samples.vectors is not None and len(zeros := np.flatnonzero(~samples.vectors.any(1))):
        raise InputError(
            f"Row {zeros[0]} of the embeddings is all zeros ({len(zeros):,} such rows), and so has no "
            "direction. Remove those rows, or compute them again."
        )
    size = None
    if backbone and samples.vectors is None:
        size = image_size(settings, backbone.input_config.size, _shorter_side(samples))
    with progress_bar("Checking images") as show:

        def progress(done: int, total: int) -> None:
            show(done, total)
            watch(done, total)

        check = check_samples(samples, settings.data.skip_broken, size, progress, settings.data.revision)
    return Source(check, check.pictures, size)


def split(source: Source, settings: Settings) -> Data:
    """The split that the run has stored, or else a new one that avoids what `init_from` trained on."""
    source.check.require_usable()
    samples, data = source.check.samples, settings.data
    parent, run_dir = settings.run.init_from, settings.run.run_dir
    inherited = lineage_of(Path(parent).expanduser()) if parent else Lineage()
    run = Path(run_dir).expanduser() if run_dir else None
    if not (splits := run and RunFolder(run).splits(samples)):
        rule = Format1HoldOut if run and keeps_format1_split(run) else HoldOut
        catch_all = catch_all_labels(samples) if data.detect_catch_all else []
        trained = inherited.seen_in(samples, source.pictures)
        fractions = data.val_fraction, data.test_fraction
        splits = split_samples(samples, *fractions, data.split_seed, data.fold, catch_all, trained, rule)
        if inherited.unseen_only is not None and "test" in splits.rows:
            doubt = (
                "The run of init_from does not say all that it trained on: test classes may have been seen."
            )
            splits = replace(splits, test_classes_seen=True, notes=(*splits.notes, doubt))
    parts, notes = dict(splits.parts), [*source.check.warnings(), *describe(splits)]
    if data.train_images and data.train_images < len(splits.train):
        parts["train"] = splits.train.take(
            balanced_subset(factorize(splits.train.labels)[1], data.train_images)
        )
        notes.append(f"Training on a sample of {data.train_images:,}.")
    lineage = inherited.after(splits.train.labels, source.pictures[splits.rows["train"]])
    return Data(source, splits, parts, lineage, notes)


def sizes_of(splits: Splits) -> dict[str, dict[str, int]]:
    return {
        name: {"images": len(part), "classes": len(set(part.labels.tolist()))}
        for name, part in splits.parts.items()
    }


def describe(splits: Splits) -> list[str]:
    unit = "images" if splits.train.vectors is None else "vectors"
    sizes = sizes_of(splits).items()
    lines = (f"  {name:<8}{n['images']:>8,} {unit} in {n['classes']:,} classes" for name, n in sizes)
    return [*splits.notes, *lines]


def _from_datasets(found: Any, settings: Settings) -> Source:
    parts = {"train": found}
    if isinstance(found, MetricDataModule):
        parts = {name: getattr(found, name) for name in PARTS[:3] if getattr(found, name) is not None}
    labels = [labels_of(part) for part in parts.values()]
    whole: ConcatDataset = ConcatDataset(list(parts.values()))
    rows, sizes = np.arange(len(whole)).astype(str), list(map(len, labels))
    # Reading every input would take an epoch, so a few stand for the contents.
    probe = Items(whole).load(np.linspace(0, len(rows) - 1, 16).astype(int))
    if not isinstance(probe, torch.Tensor):
        raise InputError("A run needs one tensor as each input. For more, use your own Trainer.")
    digests = np.strings.add(f"{hashes([probe.cpu().double().numpy().round(3).tobytes()])[0]}-", rows)

    def column(name: str) -> np.ndarray:
        each = zip((groups_of(part, name) for part in parts.values()), sizes, strict=True)
        return np.concatenate([[""] * size if given is None else given.astype(str) for given, size in each])

    groups, cameras = column("groups"), column("cameras")
    samples = Samples(rows, np.concatenate(labels).astype(str), Path.cwd(), digests=digests)
    samples = replace(
        samples, splits=np.repeat(list(parts), sizes), cameras=cameras if any(cameras) else None
    )
    if any(groups):
        samples = replace(samples, groups=np.where(groups == "", digests, groups))
    samples = set_aside(samples, settings.data.set_aside)
    return Source(Check(samples), hashes(digests[samples.paths.astype(int)].tolist()), dataset=whole)


def _shorter_side(samples: Samples) -> float:
    sides = []
    for path in samples.paths[:: max(1, len(samples) // 64)]:
        with suppress(Exception), Image.open(samples.root / path) as image:  # the check names broken files
            sides.append(min(image.size))
    return float(np.median(sides or [224]))
