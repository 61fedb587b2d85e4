"""Claims a run's folder: starts a new run in it, or makes sure that the one there is the same."""

import platform
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from metriclab import __version__
from metriclab.console import say
from metriclab.data.splits import Splits
from metriclab.errors import InputError
from metriclab.experiments.code_digests import described
from metriclab.experiments.config import PairingError, compose_config
from metriclab.experiments.dataset import sizes_of
from metriclab.experiments.experiment import Experiment
from metriclab.experiments.features import version_of
from metriclab.runs.config import (
    Config,
    differences,
    hyperparameters,
    key_of,
    with_stored_defaults,
    with_values,
)
from metriclab.runs.folder import RunFolder
from metriclab.runs.migrations import AS_FORMAT_1, keeps_format1_split, with_stored_reading
from metriclab.training.distributed import Rank

_LIBRARIES = ("torch", "torchvision", "timm", "pytorch-lightning", "numpy", "pillow")


def folder_for(run_dir: str | None) -> Path:
    """The folder that the user named, or a new one under `runs`."""
    if run_dir:
        return Path(run_dir).expanduser()
    Path("runs").mkdir(exist_ok=True)
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for number in count(1):
        with suppress(FileExistsError):
            (path := Path("runs", stamp if number == 1 else f"{stamp}_{number}")).mkdir()
            break
    return path


def as_started(config: Config) -> Config:
    """`config` with the defaults that another release has started its run, or its sweep, with."""
    if not config["run_dir"]:
        return config
    folder = RunFolder(Path(config["run_dir"]).expanduser())
    if folder.started:
        folder.record()  # refuses a newer format
    if not folder.configured:
        return with_values(config, AS_FORMAT_1) if keeps_format1_split(folder.path) else config
    if (stored := folder.config()).get("release") == __version__:
        return config
    overrides, config_dir = config["overrides"], config["config_dir"] and Path(config["config_dir"])
    typed = {*map(key_of, [*stored.get("overrides", ()), *overrides]), "logger", "experiment"}
    earlier = {
        group: choice
        for group, choice in stored.get("choices", {}).items()
        if choice and choice != config["choices"].get(group) and group not in typed
    }
    if earlier:
        with suppress(PairingError):  # the user has named another loss, and will be shown that difference
            again = compose_config([*map("=".join, earlier.items()), *overrides], config_dir)
            config = config | {key: again[key] for key in (*earlier, "choices") if key in again}
    return with_stored_reading(with_stored_defaults(stored, config), folder.record())


@contextmanager
def opened(experiment: Experiment, rank: Rank, asked: Config) -> Iterator[RunFolder]:
    """The folder, which the first rank holds for writing unless the run has finished there."""
    config, splits = described(experiment.resolved.config), experiment.data.splits
    used, fingerprint = hyperparameters(config), splits.fingerprint()
    views = rank.all_gather((used, fingerprint))
    if any(view != views[0] for view in views):
        raise InputError("The nodes differ in their settings or data. Give each the same of both.")
    folder = RunFolder(rank.on_rank_zero(lambda: folder_for(config["run_dir"])))
    config |= {"run_dir": str(folder.path), "release": __version__}
    with ExitStack() as held:
        is_new = rank.on_rank_zero(lambda: _claim(folder, config, splits, fingerprint, held))
        today = hyperparameters(described(asked))
        changed = (name for name in used if today.get(name) not in (used[name], "auto", None))
        if kept := ", ".join(f"{name}={used[name]}" for name in changed):
            say(f"Another release started this run, which keeps its settings: {kept}.")
        try:
            yield folder
        except InputError:
            if is_new and not folder.checkpoint.exists():  # so that the corrected command is not refused
                (folder.path / "config.yaml").unlink(missing_ok=True)
            raise


def _claim(folder: RunFolder, config: Config, splits: Splits, fingerprint: str, held: ExitStack) -> bool:
    """Whether the run is a new one."""
    if (folder.path / "sweep.json").is_file():
        raise InputError(f"{folder.path} holds a sweep. Add -m to join it, or choose another run_dir.")
    if folder.is_foreign:
        raise InputError(f"{folder.path} is neither a run nor an empty folder. Choose another run_dir.")
    if not folder.finished:
        held.enter_context(folder.claim())
    if not folder.configured:
        versions = {"python": platform.python_version(), "metriclab": __version__}
        record = {
            "id": secrets.token_hex(6),
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "fingerprint": fingerprint,
            "splits": sizes_of(splits),
            "versions": versions | {name: version_of(name) for name in _LIBRARIES},
        }
        folder.start(config, record, splits)
        return True
    changes = differences(folder.config(), config)
    if changes or folder.record().get("fingerprint") != fingerprint:
        cause = "; ".join(changes) or "the data's contents"
        advice = "Choose another run_dir"
        if folder.finished:
            advice += f"; init_from={folder.path} would start it from that run's weights"
        raise InputError(f"{folder.path} holds a run that differs from this one in {cause}. {advice}.")
    return False
