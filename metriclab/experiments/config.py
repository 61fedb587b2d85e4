"""From overrides to a resolved config of plain data, with every mistake named."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, partial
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
    key_of,
    literal_path,
    override_for,
    quoted,
    values_of,
    without_interpolation,
)
from metriclab.experiments.typos import require_no_typos, unknown_choice, unknown_setting
from metriclab.runs.config import RECORDS, Config, flatten, with_values

_DEFINING = ("backbone.name", "head.pooling", "head.fit_images")  # all that sets some choices apart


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
            raise unknown_setting(key, known)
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
    """Compose the config that `metriclab train` would run for these overrides.

    Args:
        overrides: As on the command line, such as `["loss=arcface", "seed=1"]`.
        config_dir: A folder of your own configs.
        name: The primary config, without `.yaml`.

    Returns:
        The settings as a plain dictionary, for `run_experiment`.

    Raises:
        InputError: A setting or choice is unknown, a value is missing, or the loss cannot use the miner.

    Examples:
        >>> compose_config(["loss=arcface", "batch_size=32"])["batch_size"]
        32
    """
    return compose_draft(overrides, config_dir, name).resolve()


def compose_draft(overrides: Sequence[str], config_dir: Path | None = None, name: str = "train") -> Draft:
    """As `compose_config`, with the interpolations left open."""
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
    _drop_replaced(settings, overrides, partial(compose_hydra, config_dir=config_dir, name=name))
    if "plan" in composed and "time_limit" not in map(key_of, overrides):  # a run's config holds the outcome
        settings["time_limit"] = None
    choices = choices or _plain(composed).get("choices", {})  # a run's own config.yaml is composed already
    require_no_typos(settings, groups, overrides, name)
    if usual == "none" and (settings.get("miner") or {}).get("_target_", "").startswith("metriclab."):
        raise PairingError(
            f"loss={choices['loss']} scores classes, not pairs or triplets, so miner={choices['miner']} has "
            "nothing to choose. Leave the miner out, or use miner=stochastic_class."
        )
    if "data.root" in paths and choices.get("data") == "glyphs":
        raise InputError("data.root needs the kind of data too: add data=folder, data=csv or another choice.")
    return Draft(settings, choices, config_dir, typed).with_values(paths)


def _drop_replaced(settings: Config, overrides: Sequence[str], composed: Callable[..., DictConfig]) -> None:
    """Where the user has replaced a recipe's part, remove what the recipe set for the old part alone.

    Hydra lays a recipe's values over whichever part is chosen, so `loss.scale` would reach a loss with no
    scale, and the recipe's `backbone.name` would undo `backbone=resnet18`.
    """
    typed = {key_of(item): item for item in overrides}
    if "experiment" not in typed:
        return
    try:
        recipe = composed([typed["experiment"]])
    except InputError:  # it leaves a choice to the user, with `???`, so it has no parts to compare with
        return
    choices = dict(recipe.hydra.runtime.choices)
    if choices.get("miner") == "auto":
        choices["miner"] = default_miner(_plain(recipe.get("loss"))) or "none"
    old = {part: f"{part}={choice}" for part, choice in choices.items() if isinstance(choice, str)}
    parts = [part for part in old.keys() & typed.keys() - {"data"} if isinstance(settings.get(part), dict)]
    if not (parts := [part for part in parts if typed[part] != old[part] and typed[part][0] not in "+~"]):
        return
    before, after = (_plain(composed([chosen[part] for part in parts])) for chosen in (old, typed))
    for part in parts:
        was, now = before.get(part) or {}, after.get(part) or {}
        for key in was.keys() & settings[part].keys():
            if any(f"{name}.".startswith(f"{part}.{key}.") for name in typed):
                continue
            if key not in now:
                del settings[part][key]
            elif f"{part}.{key}" in _DEFINING and was[key] != now[key]:
                settings[part][key] = now[key]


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
                raise unknown_choice(group, each, groups[group])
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
                    raise unknown_setting(key, [*known, *groups]) from None
            raise


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node) if OmegaConf.is_config(node) else node


@contextmanager
def as_input_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise InputError(" ".join(str(error).partition("Config search path")[0].split())) from error
