"""A run's config as plain data, and what in it decides the result."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from metriclab import __version__

Config = dict[str, Any]

# What a stored config says about itself.
RECORDS = ("config_dir", "choices", "overrides", "release", "resolved", "plan", "code")
# Where and on what a run is carried out. The data's contents are compared through their fingerprint.
_OF_TRAINER = (
    *("accelerator", "devices", "num_nodes", "workers", "strategy", "profiler", "enable_progress_bar"),
    *("log_every", "log_every_n_steps", "checkpoint_minutes", "keep_checkpoint", "enable_checkpointing"),
)
_INCIDENTAL = (
    *RECORDS[:-1],
    *("run_dir", "logger", "data.root", "data.image_root", "data.download", "evaluator.route"),
    *(f"trainer.{name}" for name in _OF_TRAINER),
)
NOTES = ("default_miner", "search", "_partial_", "_convert_")  # keys in a part's file that are no arguments
_SHAPE = ("num_classes", "embedding_dim", "embedding_size", "in_features")
_LENGTH = ("total_steps", "total_iters", "T_max", "step_size", "steps_per_epoch")
FILLED_IN = (*_SHAPE, *_LENGTH)  # arguments that any part may leave at `auto`
# What `auto` became follows from the machine or from other settings, so it is compared as `auto`.
_DERIVED = (*FILLED_IN, "precision", "val_every", "freeze_batch_norm")


def flatten(config: Config, prefix: str = "") -> dict[str, Any]:
    """Each setting under its dotted name."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return flat


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def hyperparameters(config: Config) -> dict[str, Any]:
    """The settings that decide what is learned and how it is scored."""
    derived = {name for name in config.get("resolved", ()) if name.rpartition(".")[2] in _DERIVED}
    return {
        name: "auto" if name in derived else value
        for name, value in flatten(config).items()
        if value != {} and _is_hyperparameter(name)
    }


def diff(old: dict[str, Any], new: dict[str, Any], excused: Iterable[str] = ()) -> list[str]:
    """A line for each setting that differs. One that is absent counts as null."""
    lines = []
    for name in old | new:
        before, now = old.get(name), new.get(name)
        if before != now and str(before) != str(now) and name not in excused:
            module = name.removeprefix("code.")
            lines.append(f"the code of {module}" if module != name else f"{name}: {before} → {now}")
    return lines


def differences(stored: Config, now: Config) -> list[str]:
    """What the user has changed since `stored` was written."""
    return diff(hyperparameters(stored), hyperparameters(now), changed_by_release(stored, now))


def changed_by_release(stored: Config, now: Config) -> set[str]:
    """The settings that differ although both commands ask the same of them: new ones, and new defaults."""
    if stored.get("release") == __version__:
        return set()
    old, new = hyperparameters(stored), hyperparameters(now)
    overrides = set(stored.get("overrides", ())) ^ set(now["overrides"])
    retyped = {key_of(override).rpartition("@")[2] for override in overrides}
    if "experiment" in retyped:  # it may set anything
        return set()
    retyped |= {"code"} & stored.keys()
    return {name for name in old | new if old.get(name) != new.get(name) and not _is_under(name, retyped)}


def with_values(node: Any, values: dict[str, Any], name: str = "") -> Any:
    """`node` with other values for those of the dotted names that it has."""
    if name in values:
        return values[name]
    if isinstance(node, dict):
        return {key: with_values(value, values, f"{name}.{key}".lstrip(".")) for key, value in node.items()}
    return node


def with_stored_defaults(stored: Config, now: Config) -> Config:
    """`now`, with the stored value wherever a release has changed a default.

    Classes are never taken from `stored`: the folder may be someone else's, and `_target_` runs code.
    """
    old = hyperparameters(stored)
    changed = changed_by_release(stored, now) & old.keys()
    return with_values(now, {name: old[name] for name in changed if "_target_" not in f"{name}{old[name]}"})


@cache
def _is_hyperparameter(name: str) -> bool:
    return not _is_under(name, _INCIDENTAL) and set(name.split(".")).isdisjoint(NOTES)


def _is_under(name: str, keys: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{key}." for key in keys))
