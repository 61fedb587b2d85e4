"""Trains an experiment's module with the run's callbacks, from its start or from its checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from metriclab.allocator import memory_reused
from metriclab.console import say
from metriclab.experiments.caching import Cached
from metriclab.experiments.initialisation import starting_point
from metriclab.experiments.lightning import datamodule_for, module_for, scheduler_for, trainer_for
from metriclab.experiments.scoring import Scorer
from metriclab.runs.folder import RunFolder
from metriclab.runs.migrations import migrated_checkpoint
from metriclab.training.best import Best, BestWeights, weights_of
from metriclab.training.checkpoint import AtomicCheckpoints, LastCheckpoint, load_checkpoint
from metriclab.training.curves import Curves, Listener, validation_row
from metriclab.training.datamodule import batches_per_epoch
from metriclab.training.health import Health
from metriclab.training.module import MetricModule
from metriclab.training.progress import Progress
from metriclab.training.signals import HeldSignals


def fit(
    cached: Cached,
    scorer: Scorer,
    folder: RunFolder,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger],
    listeners: Sequence[Listener],
) -> Best:
    """The best model on validation or, with no validation, the last."""
    experiment, rank, settings = cached.experiment, cached.rank, cached.experiment.settings.trainer
    curves, start = Curves(folder.curves_file, listeners), None
    if saved := rank.on_rank_zero(lambda: _saved_state(cached, scorer, folder)):
        say(f"Resuming after step {saved['global_step']}.")
    else:
        start = starting_point(cached, scorer)
        if rank.is_global_zero:
            curves.add(row := validation_row(0, start.scores))
            for logger in loggers:
                logger.log_metrics({name: value for name, value in row.items() if name != "step"}, 0)
        if not experiment.resolved.max_steps:
            return start

    module, data = module_for(cached, scorer), datamodule_for(cached, scorer)
    cached.network.train()
    health, signals, io = Health(), HeldSignals(), AtomicCheckpoints(saved)
    best = BestWeights(start if experiment.resolved.keep_start else None)
    minutes = settings.checkpoint_minutes if settings.enable_checkpointing else None
    last = LastCheckpoint(folder.checkpoint, minutes, signals, health.check)
    every = [health, best, *callbacks, Progress(), curves, last]
    trainer = trainer_for(experiment, rank, folder.path, every, loggers, io)
    del saved  # Lightning lets go of it once it is restored
    with signals, memory_reused():
        trainer.fit(module, data, ckpt_path=folder.checkpoint if io.loaded else None)
    cached.network.to(rank.device)  # Lightning moves it to the CPU when it is done
    if best.best and best.best.scores and trainer.enable_validation and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        # A step of the user's own may score other embeddings than the model's, and a limit only some.
        is_whole = type(module) is MetricModule and settings.limit_val_batches is None
        return best.best if is_whole else replace(best.best, embeddings=None)
    return Best(trainer.global_step, None, weights_of(cached.network))


def _saved_state(cached: Cached, scorer: Scorer, folder: RunFolder) -> dict[str, Any] | None:
    if not folder.checkpoint.exists():
        return None
    experiment = cached.experiment
    epoch = batches_per_epoch(len(experiment.data.parts["train"]), experiment.settings.run.batch_size)
    state = load_checkpoint(folder.checkpoint)
    return migrated_checkpoint(state, epoch, scheduler_for(experiment), scorer.baseline_fits)
