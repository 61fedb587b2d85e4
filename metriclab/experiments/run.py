"""The one function that takes a config to a finished run folder, whoever launches it."""

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pytorch_lightning import Callback
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from metriclab.cache.leases import cache_lease
from metriclab.console import console, say, say_once
from metriclab.errors import InputError, RunError
from metriclab.experiments.caching import Cached
from metriclab.experiments.code_digests import with_code
from metriclab.experiments.components import build
from metriclab.experiments.dashboards import loggers_for
from metriclab.experiments.experiment import Experiment, build_experiment
from metriclab.experiments.fit import fit
from metriclab.experiments.hardware import hardware_of, join
from metriclab.experiments.lightning import as_list, quietly, require_instance, trainer_for
from metriclab.experiments.opening import as_started, folder_for, opened
from metriclab.experiments.planner import clock
from metriclab.experiments.planner.deadline import Deadline
from metriclab.experiments.planner.reuse import plan_for
from metriclab.experiments.planner.settings import with_plan
from metriclab.experiments.processes import is_launched, run_in_processes
from metriclab.experiments.scoring import Scorer
from metriclab.experiments.settings import Settings
from metriclab.runs.config import Config
from metriclab.runs.folder import RunFolder
from metriclab.runs.onnx_export import warn_if_not_exportable
from metriclab.training.best import weights_of
from metriclab.training.curves import Listener
from metriclab.training.distributed import Rank


def run_experiment(
    config: Config,
    listeners: Sequence[Listener] = (),
    callbacks: Sequence[Callback] = (),
    began: float | None = None,
) -> RunFolder:
    """Train and score. A run that is already in `run_dir` is continued or, if finished, left as it is.

    Args:
        config: From `compose_config`.
        listeners: Each is called with every row of the curves, in this process.
        callbacks: For Lightning, beside the config's own.
        began: The `time.time()` from which `time_limit` counts. The default is now.

    Returns:
        The finished run.

    Raises:
        InputError: A setting or a file is wrong, or `run_dir` holds a different run.
        RunError: The run started and could not finish.
    """
    began = began or clock.now()
    settings = Settings.of(with_code(as_started(config)))
    if settings.trainer.processes > 1 and not is_launched():
        hardware_of(settings.trainer)
        folder = RunFolder(folder_for(config["run_dir"]))
        work = partial(
            run_experiment, config | {"run_dir": str(folder.path)}, callbacks=callbacks, began=began
        )
        run_in_processes(work, settings.trainer.devices, folder.path, listeners)
        return folder

    rank = join(settings.trainer)
    console.quiet |= not rank.is_global_zero
    with _explaining_failures(), cache_lease(), quietly():
        plan, source = plan_for(settings.config, began, rank)
        if plan.values:
            config = with_plan(config, plan.values)
            settings = Settings.of(with_plan(settings.config, plan.values))
        experiment = build_experiment(settings, source)
        callbacks = as_list([build(experiment.resolved.config.get("callbacks"), "callbacks"), callbacks])
        callbacks = [require_instance(callback, Callback, "callbacks") for callback in callbacks]
        if any(settings.trainer_arguments.values()):  # so that what Lightning refuses leaves no folder
            trainer_for(experiment, rank, Path())
        with opened(experiment, rank, asked=config) as folder:
            if rank.on_rank_zero(lambda: folder.finished):
                say("This run has finished already.")
            else:
                if plan.lines:
                    say("\n".join(plan.lines))
                if plan.last_step_by:
                    callbacks.append(Deadline(plan.last_step_by, folder))
                with _explaining_failures(folder):
                    _train(experiment, rank, folder, callbacks, listeners)
            rank.all_gather(None)  # no rank leaves before the results are written
    return folder


def _train(
    experiment: Experiment,
    rank: Rank,
    folder: RunFolder,
    callbacks: Sequence[Callback],
    listeners: Sequence[Listener],
) -> None:
    say_once("\n".join(experiment.data.notes))
    say(_summary(experiment, rank))
    if rank.is_global_zero and not experiment.is_built_in:
        warn_if_not_exportable(experiment.model, experiment.example)
    model = experiment.model.to(rank.device)
    if experiment.settings.trainer.sync_batch_norm and model.encoder:
        from timm.layers import convert_sync_batchnorm  # Lightning's own drops timm's fused activations

        model.encoder.network = convert_sync_batchnorm(model.encoder.network)
    cached = Cached(experiment, rank)
    scorer, start = Scorer(cached), weights_of(cached.network)
    logger = experiment.resolved.config.get("logger") if rank.is_global_zero else None
    with loggers_for(logger, folder) as loggers:
        try:
            best = fit(cached, scorer, folder, callbacks, loggers, listeners)
        except BaseException:
            cached.network.load_state_dict(start)  # the user's own network is the next try's baseline too
            raise
        scorer.finish(folder, scorer.keep(best, start))
    if rank.is_global_zero and not experiment.settings.trainer.keep_checkpoint:
        folder.checkpoint.unlink(missing_ok=True)


def _summary(experiment: Experiment, rank: Rank) -> str:
    settings, resolved = experiment.settings, experiment.resolved
    model = settings.backbone.name if settings.backbone else "A head"
    if size := experiment.data.source.image_size:
        model += f" at {size} px"
        if experiment.train_size:
            model += f", trained at {experiment.train_size}"
        if resolved.cache_features:
            model += ", frozen (embedded once, so with no augmentation)"
        if resolved.cache_tokens:
            model += ", on cached tokens (so with no crops or flips)"
    named = {resolved.config["choices"].get(group): group for group in ("loss", "sampler", "miner")}
    method = (f"{named[name]}={name}" for name in named if name not in (None, "none", "class_balanced"))
    devices = f"{rank.count} × {rank.device.type}" if rank.count > 1 else rank.device.type
    work = f"{resolved.max_steps:,} steps of {settings.run.batch_size}"
    return f"{model}: {', '.join(method)}; {work} on {devices} in {str(rank.dtype).removeprefix('torch.')}."


@contextmanager
def _explaining_failures(folder: RunFolder | None = None) -> Iterator[None]:
    """Say what to do about a lack of memory, a dead worker or, once there is a `folder`, a failed write."""
    try:
        yield
    except RunError:
        raise
    except MisconfigurationException as error:
        raise InputError(f"Lightning refused this run's settings: {error}") from error
    except (MemoryError, RuntimeError, OSError, EOFError) as error:
        if str(error).startswith("Early stopping conditioned on"):  # a name that is not logged
            raise InputError(str(error)) from error
        waiting = any(frame.name == "_try_get_data" for frame in traceback.extract_tb(error.__traceback__))
        if waiting or re.search(r"DataLoader worker \(pid|shared memory", str(error)):
            advice = (
                "A process that loads images has died, most likely for lack of memory or of room in "
                "/dev/shm. Lower trainer.workers, and run the same command with the same run_dir."
            )
        elif isinstance(error, MemoryError) or re.search("(out of|allocate) memory|ALLOC_FAILED", str(error)):
            advice = (
                "Out of memory. Lower batch_size, data.image_size or memory, keep the batch with "
                "chunk_size=32, or train less of the backbone (backbone.train_blocks=2), in a new run_dir."
            )
        elif folder and isinstance(error, OSError):
            advice = (
                f"The run stopped: {error}. What it had saved is whole: mend the cause, and run the same "
                f"command with run_dir={folder.path} to go on."
            )
        else:
            raise
        raise RunError(advice) from error
