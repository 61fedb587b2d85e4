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
from metriclab.models.batches import Images, Tokens, embed
from metriclab.models.embedder import LowerHalf
from metriclab.models.precision import compute_dtype

from .. import peers
from ..harness import Bench, Shortfall, Timed
from ..inputs import DINO

OPT_IN = True
SIZE, FIXED_BLOCKS = 168, 8
# Both sides' settings were chosen on validation classes.
THEIR_LOSS, THEIR_RATE = "multi_similarity", 1e-5
OURS = f"""data=cars data.image_size={SIZE} data.val_fraction=0 backbone=dinov2_small batch_size=16
per_class=2 head.frozen=true head.shrinkage=0.1 loss=normalized_softmax loss.scale=7 optimizer.lr=6e-5
optimizer.loss_lr=1e-3 data.cache_tokens=true score_test=false trainer.accelerator=cpu"""
# Training images and steps: a new run with each, until one reaches the peer's score.
BUDGETS = (1300, 140), (2000, 220), (3000, 330), (4500, 500)


def files(samples: Samples) -> list[str]:
    return [str(samples.root / path) for path in samples.paths]


def ours(root: Path, test: Samples, goal: float, budgets: tuple[tuple[int, int], ...]) -> Timed:
    rows, cpu, tokens = np.arange(len(test)), torch.device("cpu"), None
    for images, steps in budgets:
        with tempfile.TemporaryDirectory() as new, patch.dict("os.environ", METRICLAB_CACHE=f"{new}/cache"):
            own = f"data.root={root}", f"data.train_images={images}", f"trainer.max_steps={steps}"
            began = time.perf_counter()
            run = run_experiment(compose_config([*OURS.split(), *own, f"run_dir={new}/run"]))
            seconds = time.perf_counter() - began
            model = load(run.path, "cpu")
        model.network.encoder.network.cut = FIXED_BLOCKS
        if tokens is None:  # all tries have the same fixed blocks, which are most of the cost of scoring
            tokens = embed(
                LowerHalf(model.network.encoder), Images(test.image, model.preprocessing), rows, cpu
            )
        embeddings = embed(model.network, Tokens(tokens.numpy()), rows, cpu)
        scores = evaluate(embeddings, test.labels) | {"steps": steps}
        print(f"{told(scores)} on {images:,} images: {seconds:.0f} s", flush=True)
        if scores["map@r"] >= goal:
            break
    return Timed(scores, [seconds])


def theirs(train: Samples, test: Samples, seconds: float, bf16: bool) -> Timed:
    data = files(train), encode(train.labels)[1]
    trained, steps = peers.fine_tune(DINO, SIZE, *data, THEIR_LOSS, THEIR_RATE, seconds, bf16)
    return Timed(evaluate(trained(files(test)), test.labels) | {"steps": steps}, [seconds])


def told(scores: dict) -> str:
    return f"{scores['recall@1']:.1%} / {scores['map@r']:.1%} in {scores['steps']} steps"


def check(own: dict, other: dict) -> str:
    both = f"{told(own)} against {told(other)}"
    return both if own["map@r"] >= other["map@r"] else Shortfall(f"NOT REACHED: {both}")


def run(bench: Bench) -> None:
    console.quiet, root = True, bench.need("cars196")
    splits = split_samples(read_cars(root), val_fraction=0)
    test, seconds, budgets = splits.test, 600, BUDGETS
    if bench.quick:
        test, seconds, budgets = test.take(np.arange(200)), 3, ((64, 1),)
    native = compute_dtype("auto", torch.device("cpu")) == torch.bfloat16
    for name, bf16 in [("PML, usual", False), ("PML, bf16", True)][: 1 + native]:
        result = theirs(splits.train, test, seconds, bf16)
        own = partial(ours, root, test, result.answer["map@r"], budgets)
        print(f"{name}: {told(result.answer)}", flush=True)
        result.memory = "not measured"
        peer = {name: lambda done=result: done}
        bench.compare(f"Cars, {DINO}, {SIZE} px", own, peer, check, turns=1)
