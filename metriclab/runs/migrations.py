"""What earlier releases stored or did, brought up to today's formats."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from metriclab.data.copies import connected, first_alike, hashes
from metriclab.data.holding_out import HoldOut, Trained, block, group_names
from metriclab.data.samples import Samples, encode


def migrated_metrics(metrics: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """The `metrics` of a run that took no account of what the `init_from` of its `config` had trained on."""
    if config.get("init_from"):
        return metrics | {"baseline_is": "inherited", "test_classes_seen": bool(metrics.get("test"))}
    return metrics | {"baseline_is": "untrained"}


def keeps_format1_split(run: Path) -> bool:
    """Whether `run`, or any run of the sweep or study that it lies in, began without a `split.json`."""
    sweep = next((folder for folder in run.absolute().parents if (folder / "sweep.json").is_file()), None)
    configs = sweep.rglob("config.yaml") if sweep else run.glob("config.yaml")
    return any(c.with_name("run.json").is_file() and not c.with_name("split.json").is_file() for c in configs)


class Format1HoldOut(HoldOut):
    """The rule of the runs that store no split: a seeded shuffle, blind to near copies and catch-alls."""

    def __init__(
        self, samples: Samples, seed: int, catch_all: Sequence[str] = (), trained: Trained | None = None
    ) -> None:
        super().__init__(replace(samples, originals=np.arange(len(samples))), seed, (), trained)
        if (groups := group_names(samples)) is not None:
            self.groups = encode(groups)[1]

    def classes_of(self, pool: np.ndarray, name: str, fraction: float, fold: int, later: float) -> np.ndarray:
        order = np.random.default_rng(self.seed).permutation(len(self.names))
        classes = order[np.isin(order, self.scorable_classes(pool))]
        start, stop = block(np.array(len(classes)), fraction, fold)
        return pool & np.isin(self.classes, classes[start:stop]) & (stop <= len(classes))

    def units(self) -> np.ndarray:
        samples = self.samples
        if samples.vectors is not None:
            contents = hashes(row.tobytes() for row in samples.vectors)
        else:
            contents = samples.paths if samples.digests is None else samples.digests
        links = np.array([self.groups, self.groups[first_alike(contents)]])
        return connected(len(samples), links)[self.groups]

    def image_draws(self, name: str, rows: np.ndarray) -> np.ndarray:
        return np.random.default_rng([self.seed, len(rows)]).random(len(rows))
