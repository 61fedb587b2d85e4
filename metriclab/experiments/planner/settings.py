"""Which settings a plan may choose, and how its choices enter a config and are found there again."""

from dataclasses import dataclass, field
from typing import Any

import yaml

from metriclab.choices import BUILT_IN
from metriclab.runs.config import Config, flatten, key_of, with_values

LOSS = "normalized_softmax"
_IF_AUTO = {"backbone.name", "backbone.train_blocks", "backbone.drop_tokens", "optimizer.lr"}
_IF_AUTO |= {"data.image_size", "data.cache_tokens", "trainer.val_every", "optimizer.loss_lr"}
_UNLESS_SET = {"backbone.freeze_mlp", "data.train_size", "data.train_images", "data.augmentation.flip"}
_UNLESS_SET |= {"head.fit_images", "trainer.max_steps"}
_WITH_LOSS = ("batch_size", "per_class", "head.frozen")
_METHOD = {"loss", "miner", "sampler", "memory", "distance", "module"}
_USUAL = {"loss": "weighted_triplet", "miner": "all", "sampler": "class_balanced", "module": "default"}


@dataclass(frozen=True)
class Plan:
    """The settings that the planner chose, and its reasons."""

    values: dict[str, Any] = field(default_factory=dict)  # by dotted name; `loss.scale` stands for the loss
    lines: tuple[str, ...] = ()  # to print
    last_step_by: float | None = None  # the time at which training must end, if the plan chose its length


def open_settings(config: Config) -> set[str]:
    """The names that the user left open. In a recipe or a config file, that takes an `auto`."""
    flat, choices = flatten(config), config["choices"]
    typed = {key_of(item).partition("@")[0] for item in config["overrides"]}
    names = {name for name in (*_IF_AUTO, *_UNLESS_SET) if flat.get(name) == "auto"}
    if not (choices.get("experiment") or config["config_dir"]):
        names |= {name for name in _UNLESS_SET if name in flat and name not in typed}
        is_usual = _USUAL.items() <= choices.items() and choices.get("distance") == "none"
        if is_usual and not _METHOD & {key.partition(".")[0] for key in typed}:
            names |= {"loss.scale", *(name for name in _WITH_LOSS if name in flat and name not in typed)}
    return names - _ruled_out(flat, typed)


def _ruled_out(flat: dict[str, Any], typed: set[str]) -> set[str]:
    """The names that other settings leave no choice in, or no use for."""
    names: set[str] = set()
    if typed & {"head", "head.dim", "optimizer.head_lr"}:
        names |= {"head.frozen", "head.fit_images"}
    if "per_class" in typed:
        names |= {"batch_size"}
    if flat.get("optimizer._target_") != "torch.optim.AdamW":
        names |= {"optimizer.lr", "optimizer.loss_lr"}
    if flat.get("backbone.frozen"):
        names |= {"backbone.train_blocks", "backbone.drop_tokens", "backbone.freeze_mlp", "head.frozen"}
        names |= {"data.cache_tokens", "optimizer.lr", "loss.scale", "head.fit_images", *_WITH_LOSS}
        names |= set() if flat.get("time_limit") else {"trainer.max_steps"}
    if flat.get("trainer.max_steps") == 0:
        names |= {"head.fit_images", "data.train_images", "data.train_size"}
    if flat.get("trainer.max_epochs"):  # epochs over a sample would be shorter than those asked for
        names |= {"trainer.max_steps", "data.train_images"}
    own_interval = flat.get("trainer.val_check_interval") or flat.get("trainer.check_val_every_n_epoch")
    if own_interval or not flat.get("time_limit"):
        names |= {"trainer.val_every"}
    return names


def with_plan(config: Config, values: dict[str, Any]) -> Config:
    """`config` with those of `values` that it leaves open. Its `plan` lists their names."""
    names = open_settings(config)
    if not (values := {name: value for name, value in values.items() if name in names}):
        return config
    if "loss.scale" in values:
        loss = yaml.safe_load((BUILT_IN / f"loss/{LOSS}.yaml").read_bytes())
        config = config | {"loss": loss, "choices": config["choices"] | {"loss": LOSS, "miner": "none"}}
        config["miner"] = {}
    return with_values(config, values) | {"plan": list(values)}


def planned_in(stored: Config) -> dict[str, Any]:
    """What a plan chose for a stored run. The backbone counts as chosen, since the default may be left."""
    flat = flatten(stored)
    names = ["backbone.name", *(stored.get("plan") or ())]
    return {name: flat[name] for name in names if isinstance(flat.get(name, ...), str | int | float | None)}
