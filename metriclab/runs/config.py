"""A run's config as plain data, and what in it decides the result."""

import hashlib
from collections.abc import Iterable
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any

from metriclab.choices import BUILT_IN

Config = dict[str, Any]

# Where and on what a run is carried out. The data's contents are compared through their fingerprint.
_INCIDENTAL = (
    *("run_dir", "config_dir", "choices", "overrides", "release", "logger", "data.root", "data.download"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.workers"),
    *("trainer.log_every", "trainer.checkpoint_minutes"),
)
NOTES = ("default_miner", "search")  # keys in a component's file that are not its arguments
# Settings that earlier runs did not store, with the values that describe those runs.
ADDED_SINCE: dict[str, Any] = {
    "backbone.drop_tokens": 0.0,
    "backbone.blend": 0.0,
    "data.cache_tokens": False,
    "data.train_images": None,
    "data.train_size": None,
    "data.detect_catch_all": True,
    "data.set_aside": [],
}
_FOR_ALL_DATA = ("data.detect_catch_all", "data.set_aside")  # the others are for images


def migrated(stored: Config) -> Config:
    """A stored config, with the settings that were added after it was written."""
    flat = flatten(stored)
    on_images = "data.cache_features" in flat and stored.get("backbone")
    for name, value in ADDED_SINCE.items():
        if on_images or (name in _FOR_ALL_DATA and "data.split_seed" in flat):
            section, key = name.split(".")
            stored[section].setdefault(key, copy(value))
    return stored


def flatten(config: Config, prefix: str = "") -> dict[str, Any]:
    """Each setting under its dotted name."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return flat


def decisive(config: Config) -> dict[str, Any]:
    """The settings that decide what is learned and how it is scored."""
    return {
        name: value
        for name, value in flatten(config).items()
        if not _is_under(name, _INCIDENTAL) and not set(name.split(".")) & set(NOTES)
    }


@cache
def release() -> str:
    """A digest of metriclab's code and built-in configs. Unlike the version, it tells checkouts apart."""
    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), *sorted(BUILT_IN.rglob("*.yaml"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def differences(stored: Config, now: Config) -> list[str]:
    """What the user has changed since `stored` was written."""
    old, new = decisive(stored), decisive(now)
    excused = changed_by_release(stored, now)
    return [
        f"{name}: {old.get(name)} → {new.get(name)}"
        for name in old | new
        if old.get(name) != new.get(name) and name not in excused
    ]


def changed_by_release(stored: Config, now: Config) -> set[str]:
    """The settings that differ although both commands ask the same of them: new ones, and new defaults."""
    if stored.get("release") == release():
        return set()
    old, new = decisive(stored), decisive(now)
    retyped = {
        override.partition("=")[0].lstrip("+~").rpartition("@")[2]
        for override in set(stored.get("overrides", ())) ^ set(now["overrides"])
    }
    if "experiment" in retyped:  # it may set anything
        return set()
    return {name for name in old | new if old.get(name) != new.get(name) and not _is_under(name, retyped)}


def with_stored_defaults(stored: Config, now: Config) -> Config:
    """`now`, with the stored value wherever a release has changed a default.

    Classes are never taken from `stored`: the folder may be someone else's, and `_target_` runs code.
    """
    old = decisive(stored)
    kept = {name for name in changed_by_release(stored, now) & old.keys() if not name.endswith("_target_")}

    def restored(node: Any, name: str) -> Any:
        if name in kept:
            return old[name]
        if isinstance(node, dict):
            return {key: restored(value, f"{name}.{key}".lstrip(".")) for key, value in node.items()}
        return node

    return restored(now, "")


def _is_under(name: str, keys: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{key}." for key in keys))
