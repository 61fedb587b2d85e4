"""The one function that takes a config to a finished run folder, whoever launches it."""

import platform
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path

from metriclab.console import console, say
from metriclab.errors import InputError, RunError
from metriclab.experiments.config import PairingError, compose_config
from metriclab.experiments.dataset import sizes_of
from metriclab.experiments.experiment import Experiment
from metriclab.experiments.overrides import key_of
from metriclab.experiments.processes import is_launched, run_in_processes
from metriclab.experiments.recipe import Recipe
from metriclab.experiments.sweeps.folder import SweepFolder
from metriclab.runs.config import Config, decisive, differences, release, with_stored_defaults
from metriclab.runs.folder import RunFolder
from metriclab.training.supervisor import Listener

_LIBRARIES = ("metriclab", "torch", "torchvision", "timm", "pytorch-lightning", "numpy", "pillow")


def run_experiment(config: Config, listeners: Sequence[Listener] = ()) -> RunFolder:
    """Train and score. A run that is already in `run_dir` is continued or, if finished, left as it is."""
    recipe = Recipe(_as_started(config))
    if recipe.trainer.processes > 1 and not is_launched():
        folder = RunFolder(folder_for(config["run_dir"]))
        run_in_processes(config | {"run_dir": str(folder.path)}, listeners)
        return folder

    trainer, rank = recipe.trainer.launch()
    console.quiet |= not rank.is_first
    with _explaining_memory(), ExitStack() as held:
        experiment = Experiment(recipe, rank)
        settled, fingerprint = experiment.settled_config(), experiment.splits.fingerprint()
        views = rank.everyone((decisive(settled), fingerprint))
        if any(view != views[0] for view in views):
            raise InputError("The nodes differ in their settings or data. Give each the same of both.")
        folder = RunFolder(rank.first_does(lambda: folder_for(config["run_dir"])))
        unfinished = rank.first_does(lambda: _open(folder, experiment, fingerprint, held))
        _say_kept_defaults(config, recipe.config)
        if unfinished:
            with _explaining_files(folder):
                experiment.run(trainer, folder, listeners)
        else:
            say("This run has finished already.")
        rank.everyone(None)  # no rank leaves before the results are written
    return folder


def folder_for(run_dir: str | None) -> Path:
    """The folder that the user named, or a new one under `runs`."""
    if run_dir:
        return Path(run_dir).expanduser()
    Path("runs").mkdir(exist_ok=True)
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for number in count(1):
        path = Path("runs", stamp if number == 1 else f"{stamp}_{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def _as_started(config: Config) -> Config:
    """`config` with the defaults that its run was started with, if another release started it."""
    folder = RunFolder(Path(config["run_dir"]).expanduser()) if config["run_dir"] else None
    if folder is None or not folder.started:
        return config
    folder.record()  # refuses a newer format
    if not folder.configured or (stored := folder.config()).get("release") == release():
        return config
    overrides, config_dir = config["overrides"], config["config_dir"] and Path(config["config_dir"])
    settled = {*map(key_of, [*stored.get("overrides", ()), *overrides]), "logger", "experiment"}
    earlier = {
        group: choice
        for group, choice in stored.get("choices", {}).items()
        if choice and choice != config["choices"].get(group) and group not in settled
    }
    if earlier:
        with suppress(PairingError):  # the user has named another loss, and will be shown that difference
            again = compose_config([*map("=".join, earlier.items()), *overrides], config_dir)
            config = config | {key: again[key] for key in (*earlier, "choices") if key in again}
    return with_stored_defaults(stored, config)


def _say_kept_defaults(asked: Config, used: Config) -> None:
    today = decisive(asked)
    kept = [
        f"{name}={value}" for name, value in decisive(used).items() if today.get(name) not in (value, "auto")
    ]
    if kept:
        say(f"Another release started this run, which keeps its settings: {', '.join(kept)}.")


def _open(folder: RunFolder, experiment: Experiment, fingerprint: str, held: ExitStack) -> bool:
    """Claim the folder for this experiment. False if the experiment has finished there already."""
    config = experiment.settled_config() | {"run_dir": str(folder.path), "release": release()}
    if SweepFolder(folder.path).file.is_file():
        raise InputError(
            f"{folder.path} holds a sweep. Add -m to add this run to it, or choose another run_dir."
        )
    if folder.is_foreign:
        raise InputError(f"{folder.path} is neither a run nor an empty folder. Choose another run_dir.")
    if not folder.finished:
        held.enter_context(folder.claim())
    if not folder.configured:
        record = {
            "id": secrets.token_hex(6),
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "fingerprint": fingerprint,
            "splits": sizes_of(experiment.splits),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        }
        folder.start(config, record, experiment.splits)
        return True
    changes = differences(folder.config(), config)
    if changes or folder.record().get("fingerprint") != fingerprint:
        cause = "; ".join(changes) or "the data's contents"
        inherit = f"; init_from={folder.path} would start it from that run's weights" * folder.finished
        raise InputError(
            f"{folder.path} holds a run that differs from this one in {cause}. "
            f"Choose another run_dir{inherit}."
        )
    return not folder.finished


@contextmanager
def _explaining_files(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"The run stopped: {error}. What it had saved is whole: mend the cause, and run the same command "
            f"with run_dir={folder.path} to go on."
        ) from error


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's own allocator has an error class for this.
        if re.search(r"DataLoader worker \(pid|shared memory", str(error)):
            raise RunError(
                "A process that loads images has died, most likely for lack of memory or of room in "
                "/dev/shm. Lower trainer.workers, and run the same command with the same run_dir."
            ) from error
        if isinstance(error, MemoryError) or re.search(
            "out of memory|allocate memory|ALLOC_FAILED", str(error)
        ):
            raise RunError(
                "Out of memory. Lower batch_size, data.image_size or memory, or train less of the backbone "
                "(backbone.train_blocks=2, or backbone.frozen=true), in a new run_dir."
            ) from error
        raise
