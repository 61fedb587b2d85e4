"""Plans once: a run that has started keeps its plan, and the jobs of a sweep share one."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from metriclab.experiments.code_digests import described
from metriclab.experiments.dataset import Source
from metriclab.experiments.planner.clock import Clock, seconds_of
from metriclab.experiments.planner.plan import Planner
from metriclab.experiments.planner.settings import Plan, open_settings, planned_in
from metriclab.experiments.settings import DEFAULT_BACKBONE
from metriclab.paths import enclosing_sweep
from metriclab.runs.config import Config, flatten, hyperparameters
from metriclab.runs.folder import RunFolder, read_json
from metriclab.runs.migrations import keeps_format1_split
from metriclab.runs.stored import StoredModel
from metriclab.storage import atomic_write
from metriclab.training.distributed import Rank

_FORMAT = 1
# Any other `data` setting may move photos into the test part, and no probe may have seen those.
_KEEP_THE_TEST_PART = {"image_size", "train_size", "train_images", "resize", "augmentation", "transform"}
_KEEP_THE_TEST_PART |= {"cache_features", "cache_tokens", "val_fraction", "fold"}
_COST_NOTHING = ("seed", "loss", "miner", "optimizer", "scheduler", "code")  # next to the network's passes
_HARDWARE = ("accelerator", "devices", "num_nodes", "workers")


def plan_for(config: Config, began: float, rank: Rank) -> tuple[Plan, Source | None]:
    """The run's plan, which may be empty, and the data if this process had to read it."""
    sources = []

    def plan() -> Plan:
        run = Path(config["run_dir"]).expanduser() if config["run_dir"] else None
        if run and RunFolder(run).configured:
            return Plan(planned_in(RunFolder(run).config()))
        if run and RunFolder(run).is_foreign:  # it is about to be refused
            return Plan()
        pinned, limit = _inherited(config, run), config.get("time_limit")
        if limit is None and not _chooses_backbone(config, pinned):
            return Plan(pinned)
        with _shared(run) as shared:
            backbone, alike = _keys(config)
            if alike in shared:
                return Plan(shared[alike], ("This job takes the plan of the sweep's first.",))
            if backbone in shared and "backbone.name" in open_settings(config):
                pinned = {"backbone.name": shared[backbone]} | pinned
            made, source = Planner(config, pinned, Clock(began, limit and seconds_of(limit)), rank).plan()
            shared[alike] = made.values
            if _chooses_backbone(config, pinned):
                shared[backbone] = made.values["backbone.name"]
        sources.append(source)
        return made

    return rank.on_rank_zero(plan), sources[0] if sources and rank.count == 1 else None


def backbone_for(config: Config) -> dict[str, Any]:
    """What `backbone=auto` stands for in the sweep that holds this run, where nothing else is planned."""
    run = Path(config["run_dir"])
    if not _chooses_backbone(config, pinned := _inherited(config, run)):
        return {name: pinned[name] for name in pinned.keys() & open_settings(config)}
    with _shared(run) as shared:
        if (key := _keys(config)[0]) not in shared:
            cpu = torch.device("cpu")  # this may be a cluster's login node
            shared[key] = Planner(config, {}, Clock(0, None), Rank(cpu)).backbone()
        return {"backbone.name": shared[key]}


def _chooses_backbone(config: Config, pinned: dict[str, Any]) -> bool:
    return "backbone.name" in open_settings(config) - pinned.keys()


def _inherited(config: Config, run: Path | None) -> dict[str, Any]:
    """What `backbone=auto` must be, where the weights or the inputs leave no choice."""
    flat = flatten(config)
    if flat.get("backbone.name") != "auto":
        return {}
    if config["init_from"]:
        parent = StoredModel.at(Path(config["init_from"]).expanduser())
        if (encoder := parent.card.encoder) and parent.preprocessing and encoder.get("library") == "timm":
            return {"backbone.name": encoder["name"], "data.image_size": parent.preprocessing.size}
    is_free = flat["backbone.pretrained"] and not (flat["backbone.weights"] or config["init_from"])
    is_free = is_free and "data.image_size" in flat and not (run and keeps_format1_split(run))
    return {} if is_free else {"backbone.name": DEFAULT_BACKBONE}


def _keys(config: Config) -> tuple[str, str]:
    """Jobs with the same first key share a backbone, and with the same second one the whole plan."""
    config = described(config)
    data = [
        config.get("time_limit"),
        {k: v for k, v in config["data"].items() if k not in _KEEP_THE_TEST_PART},
    ]
    whole = [data, sorted(open_settings(config)), config["data"].get("cache_tokens")]
    if config.get("time_limit"):
        whole += [config["trainer"].get(name) for name in _HARDWARE]
        settings = hyperparameters(config).items()
        whole += [item for item in settings if item[0].partition(".")[0] not in _COST_NOTHING]
    first, second = (hashlib.sha256(json.dumps(each).encode()).hexdigest()[:16] for each in (data, whole))
    return first, second


@contextmanager
def _shared(run: Path | None) -> Iterator[dict[str, Any]]:
    """The choices of the sweep that `run` lies in, if any. Other jobs wait while one plans."""
    if not (run and (sweep := enclosing_sweep(run))):
        yield {}
        return
    path = sweep / "plans.json"
    with FileLock(sweep / ".plans.lock"):
        yield (plans := read_json(path, _FORMAT)["plans"] if path.is_file() else {})
        with atomic_write(path) as scratch:
            scratch.write_text(json.dumps({"format": _FORMAT, "plans": plans}, indent=2) + "\n")
