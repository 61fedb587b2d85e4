"""Errors for a mistyped setting or choice, with the name that was probably meant."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from omegaconf import OmegaConf

from metriclab.choices import BUILT_IN
from metriclab.errors import InputError, unknown
from metriclab.paths import data_overrides
from metriclab.runs.config import Config, flatten, key_of

# What other frameworks call our settings, where the spelling is no guide.
_OTHER_NAMES = {
    "backbone": ("model", "arch"),
    "optimizer.lr": ("learning_rate",),
    "scheduler": ("schedule",),
    "time_limit": ("timeout", "time_budget"),
    "run_dir": ("out", "output", "output_dir"),
    "trainer.accelerator": ("device",),
    "trainer.devices": ("gpus",),
    "trainer.max_epochs": ("epochs", "num_epochs"),
    "trainer.max_steps": ("steps", "iterations"),
    "trainer.workers": ("num_workers",),
}
_TOP_LEVEL = OmegaConf.load(BUILT_IN / "train.yaml").keys() - {"defaults"}


def require_no_typos(settings: Config, groups: Iterable[str], overrides: Sequence[str], name: str) -> None:
    """The user may add settings, as with `+tag=x`, unless one looks like a slip for one of ours."""
    usual = {*_TOP_LEVEL, *groups}
    if missing := sorted(usual - settings.keys() - {*groups, "time_limit"}):
        raise InputError(f"The config {name} has no {missing[0]}. Start its defaults list with `- train`.")
    known = flatten({key: settings[key] for key in usual & settings.keys()})
    for key in settings.keys() - usual - {"tune"}:
        is_used = f"${{{key}" in repr(settings)
        if not is_used and (_meant(key, known) or get_close_matches(key, usual, cutoff=0.75)):
            raise unknown_setting(key, [*known, *usual])
    if "_target_" not in (settings.get("miner") or {}):  # there is no signature to refuse them
        for key in (key_of(item) for item in overrides if item.startswith("+miner.")):
            raise unknown_setting(key, known.keys() - {key})


def unknown_choice(group: str, choice: str, known: list[str]) -> InputError:
    if group == "data" and (data := data_overrides(choice)):
        return InputError(f"data= takes the kind of data, not its path. Write {data}")
    timm = " For any of timm's models, write backbone=timm backbone.name=NAME."
    return InputError(f"{unknown(group, choice, known)}{timm if group == 'backbone' else ''}")


def unknown_setting(key: str, known: Iterable[str]) -> InputError:
    """Offers the settings of this name elsewhere, or else those of its section, or else the nearest."""
    section = key.rpartition(".")[0]
    known = [name for name in known if "._" not in name and ".search." not in name]
    if meant := _meant(key, known):
        return InputError(f"Unknown setting '{key}'. Did you mean {' or '.join(map(repr, meant))}?")
    if same_section := [name for name in known if section and name.rpartition(".")[0] == section]:
        return InputError(f"{unknown('setting', key, same_section)} To add it, write +{key}=...")
    return InputError(f"{unknown('setting', key, known)} --cfg lists every setting.")


def _meant(key: str, known: Iterable[str]) -> list[str]:
    last = key.rpartition(".")[2]
    return [name for name in known if last in (name, *_OTHER_NAMES.get(name, ())) or name.endswith(f".{key}")]
