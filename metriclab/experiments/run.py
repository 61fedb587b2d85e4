"""The one function that takes a config to a finished run folder, whoever launches it."""

import platform
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path

import torch

from metriclab.console import console, say
from metriclab.errors import InputError, RunError
from metriclab.experiments.dataset import sizes_of
from metriclab.experiments.experiment import Experiment
from metriclab.experiments.processes import is_launched, run_in_processes
from metriclab.experiments.recipe import Recipe
from metriclab.runs.config import Config, differences
from metriclab.runs.folder import RunFolder
from metriclab.training.supervisor import Listener


def run_experiment(config: Config, listeners: Sequence[Listener] = ()) -> RunFolder:
    """Train and score. A run that is already in `run_dir` is continued or, if finished, left as it is."""
    recipe = Recipe(config)
    if recipe.trainer.processes > 1 and not is_launched():
        folder = RunFolder(folder_for(config["run_dir"]))
        run_in_processes(config | {"run_dir": str(folder.path)})
        return folder

    trainer, rank = recipe.trainer.launch()
    console.quiet = not rank.is_first
    with _explaining_memory(), ExitStack() as held:
        experiment = Experiment(recipe, rank)
        folder = RunFolder(rank.first_does(lambda: folder_for(config["run_dir"])))
        if rank.first_does(lambda: _open(folder, experiment, held)):
            experiment.run(trainer, folder, listeners)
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


def _open(folder: RunFolder, experiment: Experiment, held: ExitStack) -> bool:
    """Claim the folder for this experiment. False if the experiment has finished there already."""
    config = experiment.settled_config() | {"run_dir": str(folder.path)}
    fingerprint = experiment.splits.fingerprint()
    if (
        not folder.started
        and folder.path.exists()
        and (folder.path.is_file() or any(folder.path.glob("[!.]*")))
    ):
        raise InputError(f"{folder.path} is neither a run nor an empty folder. Choose another run_dir.")
    if not folder.finished:
        held.enter_context(folder.claim())
    if folder.started and (folder.path / "config.yaml").exists():
        changes = differences(folder.config(), config)
        if folder.record()["fingerprint"] != fingerprint and not changes:
            changes = ["the data's contents"]
        if changes:
            raise InputError(
                f"{folder.path} holds a run that differs from this one in {'; '.join(changes)}. "
                f"Choose another run_dir; init_from={folder.path} would start it from that run's weights."
            )
    else:
        libraries = ("metriclab", "torch", "torchvision", "timm", "pytorch-lightning", "numpy", "pillow")
        record = {
            "id": secrets.token_hex(6),
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "fingerprint": fingerprint,
            "splits": sizes_of(experiment.splits),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in libraries},
        }
        folder.start(config, record)
    if folder.finished:
        say("This run has finished already.")
    return not folder.finished


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(
            error
        ):
            raise
        raise RunError(
            "Out of memory. Lower batch_size, data.image_size or memory, or train less of the backbone "
            "(backbone.train_blocks=2, or backbone.frozen=true), in a new run_dir."
        ) from error
