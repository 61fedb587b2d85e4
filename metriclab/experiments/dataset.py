"""From the `data` settings to checked, split samples."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from metriclab.data.catch_all import catch_all_labels
from metriclab.data.check import Check
from metriclab.data.holding_out import HoldOut
from metriclab.data.samples import Samples
from metriclab.data.splits import Splits, split_samples
from metriclab.data.transforms import Augmentation, Preprocessing
from metriclab.errors import InputError
from metriclab.experiments.features import MODEST_BYTES
from metriclab.experiments.overrides import key_of
from metriclab.models.backbone import Backbone
from metriclab.models.embedder import Encoder, LowerHalf
from metriclab.ranges import require_count
from metriclab.runs.folder import RunFolder
from metriclab.runs.lineage import Lineage
from metriclab.runs.migrations import Format1HoldOut, keeps_format1_split


@dataclass(frozen=True)
class DataSettings:
    """The settings that all data sets share. The other `data` settings go to the reader."""

    val_fraction: float = 0.2
    test_fraction: float = 0.2
    split_seed: int = 0
    fold: int = 0
    detect_catch_all: bool = True
    set_aside: Sequence[str | int] = ()
    train_images: int | None = None
    image_size: int | Literal["auto"] = "auto"
    train_size: int | None = None
    resize: Literal["crop", "squash"] = "squash"
    augmentation: Augmentation | None = None
    cache_features: bool = True
    cache_tokens: bool | Literal["auto"] = "auto"
    skip_broken: bool = False

    def __post_init__(self) -> None:
        if self.image_size != "auto":
            Preprocessing(self.image_size)  # refuses a size out of range
        if self.train_images is not None:
            require_count("data.train_images", self.train_images, least=8)  # of two classes at least
        if self.train_size is not None:
            require_count("data.train_size", self.train_size)

    def size_for(self, samples: Samples, backbone: Backbone) -> int:
        """The size that the weights expect, up to 224, but no more than the photos have pixels for."""
        if self.image_size != "auto":
            return self.image_size
        sides = []
        for path in samples.paths[:: max(1, len(samples) // 64)]:
            with (
                suppress(Exception),
                Image.open(samples.root / path) as image,
            ):  # the check names broken files
                sides.append(min(image.size))
        unit = 28 if "patch14" in backbone.name else 32
        enough = unit * math.ceil(np.median(sides or [224]) / unit)
        return min(backbone.expects.size, 224, max(enough, 2 * unit))

    def train_size_for(self, encoder: Encoder) -> int | None:
        """The size of the training images, if they are to be smaller than the others."""
        if self.train_size is None or self.train_size >= encoder.spec.preprocessing.size:
            return None
        encoder.probe(self.train_size, "data.train_size")
        return self.train_size

    def caches_tokens(
        self,
        encoder: Encoder | None,
        train: int,
        others: int,
        overrides: Sequence[str],
        train_size: int | None = None,
    ) -> bool:
        """Whether to train on what a transformer's fixed blocks gave once, in place of augmented images.

        `train` and `others` are the numbers of images.
        """
        lower = LowerHalf(encoder) if encoder and encoder.network.cut and self.cache_features else None
        typed = any(key_of(override).startswith("data.augmentation.") for override in overrides)
        augments = self.augmentation is not None and (typed or self.augmentation != Augmentation())
        if self.cache_tokens == "auto":
            if lower is None or augments:
                return False
            return train * lower.bytes_each(train_size) + others * lower.bytes_each() <= MODEST_BYTES
        if self.cache_tokens and augments:
            raise InputError("Cached tokens cannot be cropped or flipped. Add data.cache_tokens=false.")
        if self.cache_tokens and lower is None:
            raise InputError(
                "data.cache_tokens=true needs data.cache_features=true and a transformer whose first blocks "
                "do not train, such as backbone=dinov2_small backbone.train_blocks=4."
            )
        return self.cache_tokens

    def split(self, check: Check, inherited: Lineage, run: Path | None) -> Splits:
        """The split that the `run` folder has stored, or else a new one that avoids what is `inherited`."""
        samples = check.samples
        if run and (stored := RunFolder(run).splits(samples)):
            return stored
        rule = Format1HoldOut if run and keeps_format1_split(run) else HoldOut
        catch_all = catch_all_labels(samples) if self.detect_catch_all else []
        trained = inherited.seen_in(samples, check.pictures)
        fractions = self.val_fraction, self.test_fraction
        splits = split_samples(samples, *fractions, self.split_seed, self.fold, catch_all, trained, rule)
        if inherited.unseen_only is None or "test" not in splits.rows:
            return splits
        doubt = (
            "The run of init_from does not say all that it trained on, so test classes may have been seen."
        )
        return replace(splits, test_classes_seen=True, notes=(*splits.notes, doubt))


def sizes_of(splits: Splits) -> dict[str, dict[str, int]]:
    return {
        name: {"images": len(part), "classes": len(set(part.labels.tolist()))}
        for name, part in splits.parts.items()
    }


def describe(splits: Splits) -> list[str]:
    unit = "images" if splits.train.vectors is None else "vectors"
    sizes = sizes_of(splits).items()
    return [
        *splits.notes,
        *(f"  {name:<8}{n['images']:>8,} {unit} in {n['classes']:,} classes" for name, n in sizes),
    ]
