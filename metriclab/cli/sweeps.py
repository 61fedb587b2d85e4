"""What `train -m` and `tune` print."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from metriclab.errors import InputError, RunError, unknown

if TYPE_CHECKING:
    from metriclab.experiments.sweeps.grid import Outcome
    from metriclab.experiments.sweeps.planning import Job
    from metriclab.runs.config import Config


def print_config(config: "Config", args: argparse.Namespace) -> None:
    """What `--cfg` and `--package` ask for."""
    import yaml
    from omegaconf import OmegaConf

    from metriclab.experiments.sweeps.planning import hydra_settings

    if args.cfg != "job":
        settings = hydra_settings(args.overrides, args.config_dir, args.config_name)
        hydra = OmegaConf.to_container(settings.hydra)
        config = {"hydra": hydra} | (config if args.cfg == "all" else {})
    for key in args.package.split(".") if args.package else ():
        if not isinstance(config, dict) or key not in config:
            raise unknown("package", args.package, config if isinstance(config, dict) else ())
        config = config[key]
    print(yaml.safe_dump(config, sort_keys=False, allow_unicode=sys.stdout.encoding == "utf-8"), end="")


def print_configs(jobs: Sequence["Job"], args: argparse.Namespace) -> None:
    for job in jobs:
        if job.draft:
            print(f"--- # {job.name}")
            print_config(job.draft.resolve(), args)
        else:
            print(f"# {job.name} is skipped. {job.reason}")


def print_outcome(outcome: "Outcome", notes: Sequence[str] = ()) -> None:
    """Print the sweep's table, and raise if a job failed."""
    from metriclab.reports.comparison import compare
    from metriclab.reports.tables import as_text

    failed = [job for job in outcome.jobs if job.status == "failed"]
    if outcome.bad_input and not outcome.count("finished"):
        raise InputError(failed[0].reason)
    print("", as_text(compare([outcome.path])), "", *notes, f"Sweep folder: {outcome.path}", sep="\n")
    if failed:
        raise RunError(
            f"{len(failed)} of {len(outcome.jobs)} jobs failed; sweep.json has the reasons. "
            f"The same command with run_dir={outcome.path} tries them again."
        )
