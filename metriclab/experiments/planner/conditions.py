"""What a plan starts from: the data's size, the room for tokens, and what the user has set."""

import math
import shutil

import psutil

from metriclab.cache.folders import cache_dir
from metriclab.experiments.dataset import Data
from metriclab.experiments.features import AUTO_CACHE_BYTES
from metriclab.experiments.planner.costs import Workload
from metriclab.experiments.planner.recipes import Conditions
from metriclab.experiments.resolve import EPOCHS, size_unit
from metriclab.experiments.settings import Settings
from metriclab.runs.config import flatten


def workload_of(data: Data, settings: Settings, validations: int) -> Workload:
    rows = {part: len(samples) for part, samples in data.parts.items()}
    test = (rows.get("test", 0) + rows.get("gallery", 0)) * settings.run.score_test
    fitted = settings.head.fit_images if settings.head else 0
    fitted = rows["train"] if fitted is None else min(fitted, rows["train"])
    return Workload(rows["train"], rows.get("val", 0), test, fitted, validations)


def conditions_of(settings: Settings, data: Data, names: set[str], checking: float | None) -> Conditions:
    """`names` are the open settings. `checking` is the time that the photos' check took, if time counts."""
    backbone, trainer, size = settings.backbone, settings.trainer, data.source.image_size
    assert backbone
    assert size
    work, unit = workload_of(data, settings, validations=2), size_unit(backbone)
    user_settings = {name: value for name, value in flatten(settings.config).items() if name not in names}
    user_settings = {name: value for name, value in user_settings.items() if value != "auto"}
    if not backbone.takes_images or settings.run.init_from:  # such a network may take one size only
        user_settings["data.image_size"] = size
    batch = 32 if {"loss.scale", "batch_size"} <= names else settings.run.batch_size
    batch *= trainer.accumulate_grad_batches
    steps = None if "trainer.max_steps" in names else trainer.max_steps
    by_epochs = (trainer.max_epochs or EPOCHS) * work.train // batch
    return Conditions(
        work,
        size,
        tuple(sorted({size, *range(2 * unit, min(backbone.input_config.size, 224) + 1, unit)})),
        _room_for_tokens(settings, may_grow=checking is not None and "data.cache_tokens" in names),
        user_settings,
        recheck=0 if data.source.check.samples.reduced_paths is None else checking or math.inf,
        steps=by_epochs if steps == "auto" else steps,
        batch_size=batch,
        frozen=backbone.frozen,
    )


def _room_for_tokens(settings: Settings, may_grow: bool) -> float:
    data = settings.data
    if data.cache_tokens is True:
        return math.inf
    if not (data.cache_tokens and data.cache_features) or data.has_own_augmentation:
        return 0
    if not may_grow:
        return AUTO_CACHE_BYTES
    # They are mapped from the disk, and are quick only while they stay in memory.
    return max(
        AUTO_CACHE_BYTES,
        min(shutil.disk_usage(cache_dir(held=False)).free, psutil.virtual_memory().total) / 2,
    )
