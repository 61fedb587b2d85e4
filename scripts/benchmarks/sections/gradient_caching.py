"""What `chunk_size` costs: one step of a large batch in chunks, beside as many images in small batches."""

import json
from functools import partial
from pathlib import Path

from ..harness import Bench, Timed, command
from ..inputs import photos
from .training import SEMI_HARD, overrides

OPT_IN = True
NETWORK, CHUNK = "resnet50.tv_in1k", 32
_RUN = """import sys, time
from metriclab.experiments.config import compose_config
from metriclab.experiments.run import run_experiment
clock = []
run_experiment(compose_config(sys.argv[1:]), [lambda row: clock.append(time.perf_counter())])
print(clock)"""


def train(folder: Path, size: int, batch: int, steps: int, chunk: int | str) -> Timed:
    """The time of `steps` steps between a first and a last, and the memory of the whole process."""
    words = overrides(NETWORK, size, folder, batch, steps + 2, 1, SEMI_HARD)
    result = command("-c", _RUN, *words, f"chunk_size={chunk}", read=json.loads)()
    return Timed(None, [result.answer[-2] - result.answer[-2 - steps]], result.memory)


def run(bench: Bench) -> None:
    size, batch = (32, 64) if bench.quick else (224, 1024)
    side = partial(train, photos(bench, batch + 256), size)
    plain = {f"Ours, {batch // CHUNK} steps of {CHUNK}": partial(side, CHUNK, batch // CHUNK, "null")}
    work = f"{NETWORK}, {size} px, a step of {batch:,} with `chunk_size={CHUNK}`"
    bench.compare(work, partial(side, batch, 1, CHUNK), plain, None, turns=1)
