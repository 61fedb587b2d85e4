"""Writes a config as an experiment file: its choices, and the settings in which it departs from them."""

from pathlib import Path

import yaml
from omegaconf import OmegaConf

from metriclab.experiments.config import Draft, compose_draft
from metriclab.runs.config import flatten
from metriclab.storage import atomic_write


def write_experiment(draft: Draft, path: Path, comment: str) -> None:
    def composed(choices: dict[str, str]) -> Draft:
        return compose_draft([f"{group}={choice}" for group, choice in choices.items()], draft.config_dir)

    chosen = {group: choice for group, choice in draft.choices.items() if group != "experiment" and choice}
    # A `group@package` can be overridden only where a group's own file has it, as loss=sum has its terms.
    offered = composed({group: choice for group, choice in chosen.items() if "@" not in group}).choices
    choices = {group: chosen[group] for group in reversed(offered) if group in chosen}
    usual, changed = flatten(composed(choices).settings), OmegaConf.create()
    for key, value in flatten(draft.settings).items():
        wanted = key.partition(".")[0] not in ("run_dir", "tune") and "search" not in key.split(".")
        if wanted and (key not in usual or usual[key] != value):
            OmegaConf.update(changed, key, value)
    content = {"defaults": [{f"override /{group}": choice} for group, choice in choices.items()]}
    text = yaml.safe_dump(content, sort_keys=False) + "\n" + (OmegaConf.to_yaml(changed) if changed else "")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as scratch:
        scratch.write_text(f"# @package _global_\n# {comment}\n{text}", encoding="utf-8")
