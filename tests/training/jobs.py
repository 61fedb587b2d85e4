"""Small runs, in this process or in real ones, and what to compare of them."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import wraps

import pytest
import torch

from metriclab.cli.main import main
from metriclab.experiments.config import compose_config
from metriclab.experiments.run import run_experiment
from metriclab.runs.folder import RunFolder
from metriclab.training.checkpoint import load_checkpoint

GLYPHS = ["data.classes=30", "data.per_class=6", "data.image_size=16"]
SMALL = [
    *("batch_size=16", "head.dim=16"),
    *("trainer.max_steps=12", "trainer.val_every=4", "trainer.log_every=1"),
    *("trainer.accelerator=cpu", "trainer.precision=32", "evaluator=numpy", "trainer.keep_checkpoint=true"),
]
# Every kind of state at once: signatures, the miner's bank, batches chosen ahead, and the memory.
STATEFUL = ["miner=stochastic_class", "miner.refresh_every=2", "memory=40"]
TOKENS = [
    *("backbone=timm", "backbone.name=test_vit", "backbone.pretrained=false", "backbone.train_blocks=2"),
    *("data.image_size=32", "data.augmentation=null", "data.cache_tokens=true"),
]
ENDLESS = ["trainer.max_steps=1000000", "trainer.val_every=1000000"]
PATIENCE = 300  # seconds; only a hang gets near it
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

# Importing takes seconds and forking does not, so jobs are forked from a server that has imported.
if os.name == "posix":
    _FORKS = multiprocessing.get_context("forkserver")
    _FORKS.set_forkserver_preload(["metriclab.experiments.run", "timm", "torch._dynamo", "matplotlib.figure"])


def arguments(folder, *overrides):
    glyphs = [] if any(override.startswith("data=") for override in overrides) else GLYPHS
    return [*glyphs, *SMALL, *overrides, f"run_dir={folder}"]


def train(folder, *overrides, listeners=()):
    return run_experiment(compose_config(arguments(folder, *overrides)), listeners)


class Crash(Exception):
    pass


def train_until(step, folder, *overrides):
    """Leave an unfinished run whose checkpoint is from before `step`."""

    def crash(row):
        if row["step"] == step:
            raise Crash

    with suppress(Crash):
        train(folder, *overrides, listeners=[crash])
    assert not RunFolder(folder).finished


def before(owner, name, action):
    """Have `action` precede each call of a method. Only for jobs: it is never undone."""
    original = getattr(owner, name)

    @wraps(original)
    def preceded(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, preceded)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def logged_steps(folder):
    path = RunFolder(folder).curves_file
    return path.read_text().count("\n") - 2 if path.exists() else 0


def training_state(folder):
    """All of a run's checkpoint that decides what it learns and keeps."""
    state = load_checkpoint(RunFolder(folder).checkpoint)
    return {
        "step": state["global_step"],
        "state_dict": state["state_dict"],
        "optimizer": state["optimizer_states"][0]["state"],
        "rates": [group["lr"] for group in state["optimizer_states"][0]["param_groups"]],
        "batches": state["MetricDataModule"],
        "best": state["callbacks"].get("BestWeights", {}),
        "curves": state["callbacks"]["Curves"]["rows"],
    }


def assert_same_run(left, right):
    """Bit for bit: all the training state, the kept model, the curves and the scores."""
    ours, theirs = (training_state(folder) for folder in (left, right))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for name in ("model.safetensors", "curves.csv"):
        assert (left / name).read_bytes() == (right / name).read_bytes(), name
    for key in ("step", "val", "test", "baseline"):
        assert RunFolder(left).metrics()[key] == RunFolder(right).metrics()[key]


class Job:
    """A process that leads a group of its own, with both its outputs in `log`."""

    def __init__(self, log):
        if os.name != "posix":
            pytest.skip("needs process groups")
        self.log = log

    def fork(self, function, *args, environment=None):
        environment = dict(os.environ) | (environment or {})
        self.process = _FORKS.Process(target=_enter, args=(self.log, environment, function, args))
        self.process.start()
        self.poll = lambda: self.process.exitcode
        return self

    def train(self, folder, *overrides, prepare=None):
        """`metriclab train`, after `prepare()` has run in the new process."""
        return self.fork(_command, ["train", *arguments(folder, *overrides)], prepare)

    def python(self, *args, environment=None):
        environment = dict(os.environ) | (environment or {})
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *args], stdout=log, stderr=log, env=environment, start_new_session=True
            )
        self.poll = self.process.poll
        return self

    def reaches(self, condition):
        wait_for(lambda: condition() or self.poll() is not None)
        assert condition(), self.output

    def signal_group(self, number):
        os.killpg(self.process.pid, number)

    def wait(self):
        wait_for(lambda: self.poll() is not None)
        return self.poll()

    @property
    def output(self):
        return self.log.read_text()

    def end(self):
        with suppress(ProcessLookupError):
            self.signal_group(signal.SIGKILL)
        self.wait()


def _enter(log, environment, function, args):
    os.setsid()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(function(*args))


def _command(argv, prepare):
    if prepare:
        prepare()
    return main(argv)
