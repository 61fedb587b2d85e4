"""Whole steps from JPEG files: the same network, batches and pixels on every side."""

import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from joblib import cpu_count

from metriclab.allocator import memory_reused
from metriclab.console import console
from metriclab.experiments.config import compose_config
from metriclab.experiments.run import run_experiment
from metriclab.models.precision import compute_dtype
from metriclab.runs.folder import RunFolder
from metriclab.samplers.class_balanced import ClassBalancedSampler
from metriclab.training.loader import BatchStream

from .. import peers
from ..harness import Bench, Timed, close, command, script
from ..inputs import DINO, RESNET, photos

# All that decides the work of a step, whatever the defaults are. Without crops, all see the same pixels.
PINNED = """data=folder data.val_fraction=0 data.test_fraction=0 score_test=false data.resize=squash
data.augmentation.min_area=1 data.augmentation.max_aspect=1 data.augmentation.flip=false
backbone=timm backbone.frozen=false backbone.train_blocks=null backbone.freeze_batch_norm=true
backbone.drop_tokens=0 data.cache_tokens=false
head=linear head.pooling=native head.dim=auto head.frozen=false head.fit_images=0
loss=weighted_triplet loss.margin=0.1 per_class=4 memory=0 seed=0
optimizer=adamw optimizer.lr=2e-5 trainer.precision=auto trainer.val_every=1000
trainer.checkpoint_minutes=99"""
SEMI_HARD = "miner=semi_hard miner.margin=0.1"


def overrides(name: str, size: int, folder: Path, batch: int, steps: int, lap: int, miner: str) -> list[str]:
    run = tempfile.mkdtemp(dir=folder.parent)
    own = f"backbone.name={name} data.image_size={size} batch_size={batch} trainer.max_steps={steps}"
    return [
        *f"{PINNED} {miner} {own} trainer.log_every={lap}".split(),
        f"data.root={folder}",
        f"run_dir={run}",
    ]


class Enough(Exception):
    """Ends a run before its last step, which also checks and saves the model."""


def ours(
    name: str, size: int, folder: Path, batch: int, steps: int, lap: int, miner: str = SEMI_HARD
) -> tuple[list, list[float]]:
    """What `peers.train` returns, from the very function that `metriclab train` calls."""
    log, waits, batches = [], [], BatchStream.__iter__

    def listen(row: dict[str, float]) -> None:
        if row["step"]:
            log.append((row["train/loss"], time.perf_counter()))
        if row["step"] == steps:
            raise Enough

    watching = patch.object(BatchStream, "__iter__", lambda stream: peers.watched(batches(stream), waits))
    with watching, suppress(Enough):
        run_experiment(compose_config(overrides(name, size, folder, batch, steps + 1, lap, miner)), [listen])
    return log, waits


def theirs(name: str, size: int, folder: Path, batch: int, tuned: bool, steps: int, lap: int) -> tuple:
    """The arguments of `peers.train`."""
    labels = np.unique([path.parent.name for path in folder.glob("*/*")], return_inverse=True)[1]
    choose, gpu = ClassBalancedSampler(np.sort(labels), batch, 4, seed=0), torch.cuda.is_available()
    bf16 = tuned and compute_dtype("auto", torch.device("cuda" if gpu else "cpu")) == torch.bfloat16
    batches = [choose(step).tolist() for step in range(steps)]
    return name, size, folder, batches, tuned, bf16, min(8, max(1, cpu_count() - 1)) * gpu, lap


def their_run(case: tuple, tuned: bool, steps: int, lap: int) -> tuple:
    with memory_reused() if tuned else nullcontext():
        return peers.train(*theirs(*case, tuned, steps, lap))


def laps(train: Callable, steps: int, lap: int) -> Timed:
    """Seconds a step after the first lap. The answer is the first loss, and the fraction spent waiting."""
    log, waits = train(steps, lap)
    losses, clock = np.transpose(log)
    first = losses[0] if lap == 1 else train(1, 1)[0][0][0]
    return Timed((first, sum(waits[lap:]) / (clock[-1] - clock[0])), (np.diff(clock) / lap).tolist())


def run(bench: Bench) -> None:
    console.quiet, gpu = True, bench.use_gpu()
    exact = not gpu and compute_dtype("auto", torch.device("cpu")) == torch.float32
    tolerance, folder = 2e-3 if exact else 0.1, photos(bench, 512)
    cases, steps, lap = [(RESNET, 128, 64), (DINO, 112, 32)], 5, 1
    if gpu:  # reading the loss stalls a GPU, so that happens once in 16 steps: two rounds of the workers
        cases, steps, lap = [(RESNET, 128, 64), (RESNET, 224, 256), (DINO, 224, 128)], 96, 16
    if bench.quick:
        cases, steps = [(RESNET, 32, 16), (DINO, 28, 16)], 2 * lap

    def check(own: tuple, other: tuple) -> str:
        return f"first loss {close(own[0], other[0], tolerance)}; loading {own[1]:.0%} against {other[1]:.0%}"

    for name, size, batch in cases:
        case = name, size, folder, batch
        loops = {
            title: partial(laps, partial(their_run, case, tuned), steps, lap)
            for title, tuned in peers.WAYS.items()
        }
        work = f"A step of {name}, {size} px, batch {batch}"
        bench.compare(work, partial(laps, partial(ours, *case), steps, lap), loops, check, turns=1)

    case = *cases[0][:2], folder, cases[0][2]
    mined, plain = (  # a lap of 5 steps has one refresh of the bank
        partial(laps, partial(ours, *case, miner=f"miner={name}"), 15, 5)
        for name in ("stochastic_class", "all")
    )
    bench.compare("A step of the first with `stochastic_class`", mined, {"Ours, `all`": plain}, None, turns=1)

    words = overrides(*case, steps, 1, SEMI_HARD)
    curves = RunFolder(Path(words[-1].partition("=")[2])).curves
    own = command("-m", "metriclab", "train", *words, read=lambda _: curves()[1]["train/loss"])
    peer = script(peers.train, *theirs(*case, True, steps, 1), read=lambda answer: answer[0][0][0])
    work = f"`metriclab train`, {steps} steps of the first"
    bench.compare(work, own, {"PML, tuned": peer}, partial(close, tolerance=tolerance), turns=1)
