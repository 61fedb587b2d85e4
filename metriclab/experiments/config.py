"""From overrides to a resolved config of plain data, with every mistake named."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Any, Self

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from metriclab.choices import BUILT_IN, config_groups
from metriclab.errors import InputError, unknown
from metriclab.experiments.overrides import (
    data_overrides,
    key_of,
    literal_path,
    override_for,
    quoted,
    values_of,
    without_interpolation,
)
from metriclab.runs.config import RECORDS, Config, flatten, with_values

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


class PairingError(InputError):
    """This loss and this miner have no meaning together. A sweep skips such a job."""


@dataclass(frozen=True)
class Draft:
    """A composed config whose interpolations are still open, so that they follow values set later."""

    settings: Config
    choices: dict[str, str | None]  # by group, or by `group@package`
    config_dir: Path | None
    overrides: list[str]  # what was asked for; the rest are defaults

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """This draft with other values for some dotted names."""
        known = flatten(self.settings)
        for key in values.keys() - known.keys():
            raise _unknown_setting(key, known)
        context = self.settings | {"choices": self.choices}
        escaped = {key: _as_setting(value, context) for key, value in values.items()}
        kept = [item for item in self.overrides if key_of(item) not in values]
        typed = kept + list(starmap(override_for, values.items()))
        return replace(self, settings=with_values(self.settings, escaped), overrides=typed)

    def resolve(self) -> Config:
        return deepcopy(self._resolved)

    @cached_property
    def _resolved(self) -> Config:
        choices = {group: choice for group, choice in self.choices.items() if "@" not in group}
        for key in sorted(key for key, value in flatten(self.settings).items() if value == "???"):
            group = key.partition(".")[0]
            raise InputError(f"{group}={choices.get(group)} needs a value for {key}: add {key}=...")
        with as_input_errors():
            settings = OmegaConf.create(self.settings | {"choices": choices})
            config: Any = OmegaConf.to_container(settings, resolve=True)
        config_dir = self.config_dir and str(self.config_dir.resolve())
        return config | {"config_dir": config_dir, "overrides": self.overrides}


def compose_config(
    overrides: Sequence[str] = (), config_dir: Path | None = None, name: str = "train"
) -> Config:
    """The config that `metriclab train` would run for these overrides."""
    return compose_draft(overrides, config_dir, name).resolve()


def compose_draft(overrides: Sequence[str], config_dir: Path | None = None, name: str = "train") -> Draft:
    groups = config_groups(config_dir)
    for override in overrides:
        if len(values_of(override)) > 1:
            raise InputError(f"'{override}' lists several values. Add -m to run a job for each.")
    last = {key_of(item): literal_path(item) for item in overrides}
    paths = {key: path for key, path in last.items() if path is not None}
    nothing = {f"{group}=null": f"{group}=none" for group, names in groups.items() if "none" in names}
    typed = [nothing.get(item, item) for item in overrides if key_of(item) not in paths]
    overrides = typed = [item for item in typed if literal_path(item) is None and item != "experiment=null"]

    if any(item.startswith("miner=stochastic_class") for item in overrides):  # also over a recipe's sampler
        overrides = ["sampler=stochastic_class", *overrides]

    # The loss names its miner, so the miner's settings can be applied only in a second composition.
    without_miner = [item for item in overrides if not key_of(item).startswith("miner.")]
    composed = compose_hydra(without_miner, config_dir, name)
    miner, usual = composed.hydra.runtime.choices.get("miner"), default_miner(_plain(composed.get("loss")))
    if miner == "auto":
        overrides = [item for item in overrides if key_of(item) != "miner"] + [f"miner={usual or 'none'}"]
    if miner == "auto" or overrides != without_miner:
        composed = compose_hydra(overrides, config_dir, name)

    chosen = composed.hydra.runtime.choices
    choices = {group: chosen[group] for group in chosen if group.partition("@")[0] in groups}
    settings = {key: value for key, value in _plain(composed).items() if key not in ("hydra", *RECORDS)}
    if "plan" in composed and "time_limit" not in map(key_of, overrides):  # a run's config holds the outcome
        settings["time_limit"] = None
    choices = choices or _plain(composed).get("choices", {})  # a run's own config.yaml is composed already
    _require_no_typos(settings, groups, overrides, name)
    if usual == "none" and (settings.get("miner") or {}).get("_target_", "").startswith("metriclab."):
        raise PairingError(
            f"loss={choices['loss']} scores classes, not pairs or triplets, so miner={choices['miner']} has "
            "nothing to choose. Leave the miner out, or use miner=stochastic_class."
        )
    if "data.root" in paths and choices.get("data") == "glyphs":
        raise InputError("data.root needs the kind of data too: add data=folder, data=csv or another choice.")
    return Draft(settings, choices, config_dir, typed).with_values(paths)


def _require_no_typos(settings: Config, groups: Iterable[str], overrides: Sequence[str], name: str) -> None:
    """The user may add settings, as with `+tag=x`, unless one looks like a slip for one of ours."""
    usual = {*_TOP_LEVEL, *groups}
    if missing := sorted(usual - settings.keys() - {*groups, "time_limit"}):
        raise InputError(f"The config {name} has no {missing[0]}. Start its defaults list with `- train`.")
    known = flatten({key: settings[key] for key in usual & settings.keys()})
    for key in settings.keys() - usual - {"tune"}:
        is_used = f"${{{key}" in repr(settings)
        if not is_used and (_meant(key, known) or get_close_matches(key, usual, cutoff=0.75)):
            raise _unknown_setting(key, [*known, *usual])
    if "_target_" not in (settings.get("miner") or {}):  # there is no signature to refuse them
        for key in (key_of(item) for item in overrides if item.startswith("+miner.")):
            raise _unknown_setting(key, known.keys() - {key})


def _as_setting(value: Any, settings: Config) -> Any:
    """A path such as `s${seed}` names settings. Any other is as literal as it was typed."""
    if isinstance(value, str) and re.search(r"\$\{[\w.]+[}:]", value):
        named = value.replace("${hydra:runtime.choices.", "${choices.")
        with suppress(OmegaConfBaseException):
            if OmegaConf.merge(settings, {"probe": named}).probe:
                return named
        for name in set(re.findall(r"\$\{([\w.]+)}", named)) - (known := flatten(settings).keys()):
            if get_close_matches(name, known, cutoff=0.8) and not Path(value).exists():
                raise InputError(f"{unknown('setting', name, known)} It stands in {value}.")
    return without_interpolation(value)


def default_miner(loss: Config | None) -> str | None:
    """The miner that a loss's file names. A sum has that of its first term to take one."""
    if not loss or "default_miner" in loss:
        return loss["default_miner"] if loss else None
    named = [default_miner(term) for term in loss.get("terms", {}).values()]
    return next((name for name in named if name != "none"), "none" if named else None)


def compose_hydra(overrides: Sequence[str], config_dir: Path | None, name: str) -> DictConfig:
    """Hydra's own composition, with its `hydra` node."""
    groups = config_groups(config_dir)
    choices = [item for item in overrides if key_of(item).partition("@")[0] in groups]
    for item in choices:
        group, choice = key_of(item).partition("@")[0], item.partition("=")[2]
        for each in choice.strip("[]").split(",") if item[0] != "~" and len(values_of(item)) == 1 else ():
            if each not in groups[group]:
                raise _unknown_choice(group, each, groups[group])
    # Hydra looks for the primary config only in the first folder.
    folders = [BUILT_IN, config_dir.resolve()] if config_dir else [BUILT_IN]
    file = f"{name.removesuffix('.yaml')}.yaml"
    first, *others = sorted(folders, key=lambda folder: not (folder / file).is_file())
    search_path = [f"hydra.searchpath=[{quoted(folder.as_posix())}]" for folder in others]
    with initialize_config_dir(str(first), version_base="1.3"), as_input_errors():
        try:
            return compose(name, [*search_path, *overrides], return_hydra_config=True)
        except HydraException:
            known = flatten(_plain(compose(name, [*search_path, *choices])))
            for item in overrides:
                key = key_of(item)
                if item not in choices and not item.startswith(("+", "hydra")) and key not in known:
                    raise _unknown_setting(key, [*known, *groups]) from None
            raise


def _unknown_choice(group: str, choice: str, known: list[str]) -> InputError:
    if group == "data" and (data := data_overrides(choice)):
        return InputError(f"data= takes the kind of data, not its path. Write {data}")
    timm = " For any of timm's models, write backbone=timm backbone.name=NAME."
    return InputError(f"{unknown(group, choice, known)}{timm if group == 'backbone' else ''}")


def _unknown_setting(key: str, known: Iterable[str]) -> InputError:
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


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node) if OmegaConf.is_config(node) else node


@contextmanager
def as_input_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise InputError(" ".join(str(error).partition("Config search path")[0].split())) from error
