"""The time limit under which a run reaches the test MAP@R that the peer has after ten minutes."""

import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from metriclab import evaluate, load, train
from metriclab.console import console
from metriclab.data.readers.cars import read_cars
from metriclab.data.readers.cub import read_cub
from metriclab.data.samples import Samples, factorize
from metriclab.data.splits import Splits, split_samples
from metriclab.models.batches import Images, embed
from metriclab.models.precision import compute_dtype

from .. import peers
from ..harness import Bench, Shortfall, Timed
from ..inputs import DINO

OPT_IN = True
DATA = {"cars": ("cars196", read_cars), "cub": ("CUB_200_2011", read_cub)}
CPU = torch.device("cpu")
DTYPE = compute_dtype("auto", CPU)


@dataclass(frozen=True)
class Race:
    data: str
    size: int
    peer_lr: float
    limits: tuple[int, ...]  # in seconds: a new run with each, until one reaches the peer's score
    peer_seconds: int = 600


RACES = (
    Race("cars", 112, 2e-5, (120, 200, 400)),
    Race("cars", 168, 1e-5, (120, 200, 400)),
    Race("cub", 112, 5e-6, (30, 60, 120, 200, 400)),
)


def ours(race: Race, root: Path, test: Samples, goal: float) -> Timed:
    """Only the network and its size are set, to the peer's. The plan chooses the rest."""
    settings = {"data.root": root, "data.image_size": race.size, "data.val_fraction": 0}
    settings |= {"backbone": "dinov2_small", "score_test": False, "trainer.accelerator": "cpu"}
    for limit in race.limits:
        with tempfile.TemporaryDirectory() as new, patch.dict("os.environ", METRICLAB_CACHE=f"{new}/cache"):
            began = time.perf_counter()
            run = train(race.data, time_limit=limit, run_dir=f"{new}/run", overrides=settings)
            seconds = time.perf_counter() - began
            model, config, steps = load(run.path, "cpu"), run.config(), run.metrics()["step"]
            images = Images(test.image, model.preprocessing)
            embeddings = embed(model.network, images, np.arange(len(test)), CPU, DTYPE).float()
        scores = evaluate(embeddings, test.labels) | {"steps": steps}
        print(f"{summary(scores)}, {config['backbone']['train_blocks']} blocks: {seconds:.0f} s", flush=True)
        if scores["map@r"] >= goal:
            break
    return Timed(scores, [seconds])


def theirs(race: Race, splits: Splits, test: Samples) -> Timed:
    data = files(splits.train), factorize(splits.train.labels)[1]
    options = race.peer_lr, race.peer_seconds, torch.bfloat16 == DTYPE
    trained, steps = peers.fine_tune(DINO, race.size, *data, *options)
    scores = evaluate(trained(files(test)), test.labels) | {"steps": steps}
    print(f"The peer: {summary(scores)}", flush=True)
    return Timed(scores, [race.peer_seconds], "not measured")


def files(samples: Samples) -> list[str]:
    return [str(samples.root / path) for path in samples.paths]


def summary(scores: dict) -> str:
    return f"{scores['recall@1']:.1%} / {scores['map@r']:.1%} in {scores['steps']} steps"


def check(own: dict, other: dict) -> str:
    both = f"{summary(own)} against {summary(other)}"
    return both if own["map@r"] >= other["map@r"] else Shortfall(f"NOT REACHED: {both}")


def run(bench: Bench) -> None:
    console.quiet = True
    for race in [Race("cars", 56, 2e-5, (30,), 3)] if bench.quick else RACES:
        folder, read = DATA[race.data]
        root = bench.need(folder)
        splits = split_samples(read(root), val_fraction=0)
        test = splits.test.take(np.arange(200)) if bench.quick else splits.test
        result = theirs(race, splits, test)
        own = partial(ours, race, root, test, result.answer["map@r"])
        peer = {f"PML, {str(DTYPE).removeprefix('torch.')}": lambda done=result: done}
        bench.compare(f"`data={race.data}`, {race.size} px", own, peer, check, turns=1)
