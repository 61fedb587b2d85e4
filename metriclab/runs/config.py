"""A run's config as plain data, and what in it decides the result."""

from typing import Any

Config = dict[str, Any]

# Where and on what a run is carried out. The data's contents are compared through their fingerprint.
_INCIDENTAL = (
    *("run_dir", "config_dir", "choices", "logger", "data.root", "data.download", "trainer.log_every"),
    *(
        "trainer.accelerator",
        "trainer.devices",
        "trainer.num_nodes",
        "trainer.workers",
        "trainer.checkpoint_minutes",
    ),
)
NOTES = ("default_miner", "search")  # keys in a component's file that are not its arguments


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
        if not f"{name}.".startswith(tuple(f"{key}." for key in _INCIDENTAL))
        and not set(name.split(".")) & set(NOTES)
    }


def differences(before: Config, now: Config) -> list[str]:
    old, new = decisive(before), decisive(now)
    return [
        f"{name}: {old.get(name)} → {new.get(name)}" for name in old | new if old.get(name) != new.get(name)
    ]
