"""What `train -m` and `tune` print."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from metriclab.errors import InputError, RunError

if TYPE_CHECKING:
    from metriclab.experiments.sweeps.grid import Outcome
    from metriclab.experiments.sweeps.planning import Job
    from metriclab.runs.config import Config


def print_config(config: "Config") -> None:
    import yaml

    print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")


def print_configs(jobs: Sequence["Job"]) -> None:
    for job in jobs:
        if job.draft:
            print(f"--- # {job.name}")
            print_config(job.draft.resolve())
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
