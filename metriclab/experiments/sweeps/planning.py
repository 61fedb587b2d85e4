"""From a command line to a sweep's jobs, each composed and checked before any starts."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from metriclab.choices import config_groups
from metriclab.errors import InputError
from metriclab.experiments.code_digests import with_code
from metriclab.experiments.config import Draft, PairingError, compose_draft, compose_hydra
from metriclab.experiments.overrides import grid, values_of
from metriclab.experiments.sections import check_plain_values
from metriclab.runs.config import key_of

_HYDRA_KEYS = ("hydra/launcher", "hydra.launcher.", "hydra.mode", "hydra.sweeper.params", "hydra.job.env_set")


@dataclass
class Job:
    """One point of a sweep's grid."""

    name: str  # of its folder
    overrides: list[str]  # those that set it apart from the other jobs
    status: str = "pending"  # or finished, failed, skipped
    reason: str | None = None
    digest: str = ""  # of its config, by which a later and larger grid knows it again
    typed: list[str] = field(default_factory=list)  # all its overrides
    run_dir: str | None = None  # of its sweep
    draft: Draft | None = None  # None if it is skipped


def defines_sweep(overrides: Sequence[str], config_dir: Path | None, name: str = "train") -> bool:
    """Whether an experiment file or an override asks for a sweep, as `-m` would."""
    keys = [key_of(override) for override in overrides]
    if not may_set_hydra(overrides, name):
        return False
    if hydra_settings(overrides, config_dir, name).hydra.mode == RunMode.MULTIRUN:
        return True
    if unused := [key for key in keys if key.startswith("hydra") and key != "hydra.mode"]:
        raise InputError(f"{unused[0]} is for sweeps. Add -m.")
    return False


def hydra_settings(overrides: Sequence[str], config_dir: Path | None, name: str) -> DictConfig:
    """The first job's config as far as it decides the `hydra` node, which has the launcher and the grid."""
    for key in map(key_of, overrides):
        if key.startswith("hydra") and not key.startswith(_HYDRA_KEYS):
            raise InputError(
                f"metriclab does not use {key}. run_dir names the folder, hydra/launcher starts the jobs, "
                "and `metriclab tune` searches."
            )
    groups = config_groups(config_dir)
    deciding = [item for item in overrides if key_of(item) in groups or key_of(item).startswith("hydra")]
    return compose_hydra([values_of(item)[0] for item in deciding], config_dir, name)


def plan(
    overrides: Sequence[str], config_dir: Path | None, name: str, check: Callable[[Job, Draft], object]
) -> list[Job]:
    """The grid's jobs. A pairing without a meaning is skipped; any other mistake refuses the whole sweep."""
    points = _points(overrides, config_dir, name)
    shared = set(points[0]).intersection(*points)
    compose = cache(partial(compose_draft, config_dir=config_dir, name=name))
    jobs: list[Job] = []
    names: dict[str, str] = {}
    for typed in points:
        varying = [item for item in typed if item not in shared]
        # A seed that is typed is always in the name, so that a later command can add another.
        named = [item for item in typed if item in varying or (key_of(item) == "seed" and name != "tune")]
        job = Job(folder_name(named), varying, typed=typed)
        jobs.append(job)
        try:
            job.draft = _draft(typed, compose)
            check(job, job.draft)
        except PairingError as error:
            if len(points) == 1:
                raise
            job.status, job.reason, job.draft = "skipped", str(error), None
            continue
        except InputError as error:
            if not varying:
                raise
            raise InputError(f"{error} (In the job {' '.join(varying)}.)") from error
        config = with_code(job.draft.resolve())
        # Jobs share the first answer to a run_dir such as runs/${now:%H-%M-%S}.
        stamped = "${now:" in str(job.draft.settings["run_dir"])
        job.run_dir = next((each.run_dir for each in jobs if stamped and each.run_dir), config["run_dir"])
        job.name = job.name or folder_name([f"loss={config['choices']['loss']}"])
        placeless = config | {"run_dir": None, "overrides": None}
        job.digest = _hash(json.dumps(placeless, sort_keys=True, default=str))
        if (twin := names.setdefault(job.digest, job.name)) != job.name:
            job.status, job.reason, job.draft = "skipped", f"It is the same as {twin}.", None
    if not any(job.draft for job in jobs):
        raise InputError(f"No job of this sweep can run. {jobs[0].reason}")
    return jobs


def check_first_job(overrides: Sequence[str], config_dir: Path | None, name: str) -> None:
    """Refuse a wrong plain value before torch loads. `plan` reports other mistakes, with their job."""
    try:
        typed = _points(overrides, config_dir, name)[0]
        config = _draft(typed, partial(compose_draft, config_dir=config_dir, name=name)).resolve()
    except InputError:
        return
    check_plain_values(config)


def folder_name(overrides: Sequence[str]) -> str:
    """`loss=lmnn,seed=0`. Where signs or length had to go, a hash keeps it apart from other names."""
    text = ",".join(override.lstrip("+") for override in overrides)
    safe = re.sub(r"[^\w.,=@+-]+", "_", text, flags=re.ASCII)[:150].strip(".")
    return safe if safe == text else f"{safe.rstrip('_')}_{_hash(text)[:6]}"


def may_set_hydra(overrides: Sequence[str], name: str) -> bool:
    """Composing takes a quarter of a second, which most commands can be spared."""
    keys = map(key_of, overrides)
    return name not in ("train", "tune") or any(key.startswith(("experiment", "hydra")) for key in keys)


def _points(overrides: Sequence[str], config_dir: Path | None, name: str) -> list[list[str]]:
    """Each job's overrides. An experiment file may have a grid of its own, over which typed values win."""
    chosen = [item for item in overrides if key_of(item) == "experiment"]
    others = [item for item in overrides if item not in chosen]
    points = []
    for experiment in grid(chosen):
        typed = [*experiment, *others]
        params: dict[str, Any] = {}
        if may_set_hydra(typed, name):
            sweeper: Any = OmegaConf.to_container(hydra_settings(typed, config_dir, name).hydra.sweeper)
            params = sweeper.get("params") or {}
        points += grid([*experiment, *(f"{key}={value}" for key, value in params.items()), *others])
    return points


def _draft(typed: Sequence[str], compose: Callable[[tuple[str, ...]], Draft]) -> Draft:
    """Hydra takes a quarter of a second to compose, so jobs that differ in their seed share that work."""
    seeds = [item for item in typed if re.fullmatch("seed=[0-9]+", item)]
    rest = [item for item in typed if item not in seeds and not key_of(item).startswith("hydra")]
    return compose(tuple(rest)).with_values({key_of(item): int(item.partition("=")[2]) for item in seeds})


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
