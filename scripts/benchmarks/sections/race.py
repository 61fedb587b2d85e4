"""How soon a run reaches the test MAP@R that the peer's usual recipe has after ten minutes."""

import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from metriclab import evaluate, load
from metriclab.console import console
from metriclab.data.readers.cars import read_cars
from metriclab.data.samples import Samples, encode
from metriclab.data.splits import split_samples
from metriclab.experiments.config import compose_config
from metriclab.experiments.run import run_experiment
from metriclab.models.precision import compute_dtype

from .. import peers
from ..harness import Bench, Timed
from ..inputs import DINO

OPT_IN = True
SIZE, MISSED = 112, "NOT REACHED: "
# Both sides' settings were chosen on validation classes.
THEIR_LOSS, THEIR_RATE = "multi_similarity", 2e-5
OURS = """experiment=cars_best data.cache_tokens=false head.fit_images=768
backbone.drop_tokens=0.5 batch_size=32 optimizer.lr=6e-5 score_test=false trainer.accelerator=cpu"""
BUDGETS = 120, 240, 480  # in steps: a new run with each, until one reaches the peer's score


def files(samples: Samples) -> list[str]:
    return [str(samples.root / path) for path in samples.paths]


def ours(root: Path, test: Samples, goal: float, budgets: tuple[int, ...]) -> Timed:
    for steps in budgets:
        with tempfile.TemporaryDirectory() as new, patch.dict("os.environ", METRICLAB_CACHE=f"{new}/cache"):
            own = f"data.root={root}", f"data.image_size={SIZE}", f"trainer.max_steps={steps}"
            began = time.perf_counter()
            run = run_experiment(compose_config([*OURS.split(), *own, f"run_dir={new}/run"]))
            seconds = time.perf_counter() - began
            scores = evaluate(load(run.path, "cpu").embed(files(test)), test.labels) | {"steps": steps}
        if scores["map@r"] >= goal:
            break
    return Timed(scores, [seconds])


def theirs(train: Samples, test: Samples, seconds: float, bf16: bool) -> Timed:
    data = files(train), encode(train.labels)[1]
    embed, steps = peers.fine_tune(DINO, SIZE, *data, THEIR_LOSS, THEIR_RATE, seconds, bf16)
    return Timed(evaluate(embed(files(test)), test.labels) | {"steps": steps}, [seconds])


def check(own: dict, other: dict) -> str:
    told = [f"{each['recall@1']:.1%} / {each['map@r']:.1%} in {each['steps']} steps" for each in (own, other)]
    return MISSED * (own["map@r"] < other["map@r"]) + " against ".join(told)


def run(bench: Bench) -> None:
    console.quiet, root = True, bench.need("cars196")
    splits = split_samples(read_cars(root), val_fraction=0)
    test, seconds, budgets = splits.test, 600, BUDGETS
    if bench.quick:
        test, seconds, budgets = test.take(np.arange(200)), 3, (1,)
    native = compute_dtype("auto", torch.device("cpu")) == torch.bfloat16
    for name, bf16 in [("PML, usual", False), ("PML, bf16", True)][: 1 + native]:
        result = theirs(splits.train, test, seconds, bf16)
        own = partial(ours, root, test, result.answer["map@r"], budgets)
        result.memory = "not measured"
        peer = {name: lambda done=result: done}
        (ratio,) = bench.compare(f"Cars, {DINO}, {SIZE} px", own, peer, check, turns=1)
        if MISSED in bench.rows[-1]:  # the times are then of different results
            bench.rows[-1] = bench.rows[-1].replace(f"{ratio:.2f}×", "none")
