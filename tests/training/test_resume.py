"""Real processes that are killed, signalled or cannot write, and then run again."""

import multiprocessing
import os
import random
import signal
import threading
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

from metriclab.errors import InputError
from metriclab.runs.folder import RunFolder
from metriclab.training.checkpoint import load_checkpoint
from metriclab.training.curves import Curves
from metriclab.training.health import Health
from tests.training.jobs import (
    ENDLESS,
    STATEFUL,
    assert_same_run,
    before,
    logged_steps,
    train,
    train_until,
    wait_for,
)

resource = pytest.importorskip("resource", reason="needs a POSIX system")

WORKERS = "trainer.workers=2"
METHODS = {"bank and memory": STATEFUL, "proxies": ["loss=proxy_anchor", "optimizer=sgd"]}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return {name: train(tmp_path_factory.mktemp("run"), *method).path for name, method in METHODS.items()}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def at_step(step, action):
    before(Curves, "add", lambda curves, row: row["step"] == step and action())


def die_writing(name, skipped=0):
    """Be killed with the file half written."""
    writes = count()

    def cut(scratch, target):
        if target.name == name and next(writes) == skipped:
            os.truncate(scratch, scratch.stat().st_size // 2)
            die()

    before(Path, "replace", cut)


def die_later(seconds):
    """Be killed a while after this process has logged its first step."""
    timer = threading.Timer(seconds, die)
    before(Curves, "add", lambda curves, row: row["step"] and timer.ident is None and timer.start())


def test_a_kill_inside_each_write_changes_nothing(job, tmp_path, undisturbed):
    run, whole = tmp_path / "run", undisturbed["bank and memory"]
    early = [("run.json", 0), ("config.yaml", 0), ("curves.csv", 1), ("last.ckpt", 0), ("last.ckpt", 1)]
    late = [(name, 0) for name in ("model.safetensors", "model.json", "test.npz", "metrics.json")]
    for name, skipped in [*early, ("curves.csv", 0), *late]:
        killed = job().train(run, *STATEFUL, prepare=partial(die_writing, name, skipped))
        assert killed.wait() == -signal.SIGKILL, killed.output
        assert not RunFolder(run).finished
    assert "Resuming after step 12." in killed.output
    train(run, *STATEFUL)
    assert_same_run(run, whole)
    assert sorted(path.name for path in run.iterdir()) == sorted(path.name for path in whole.iterdir())


@pytest.mark.parametrize("name", METHODS)
def test_kills_at_random_moments_change_nothing(job, tmp_path, undisturbed, name):
    run, moments = tmp_path / "run", random.Random(name)
    overrides = [*METHODS[name], WORKERS, "trainer.checkpoint_minutes=0"]  # so that many kills hit a save
    for _ in range(4):
        killed = job().train(run, *overrides, prepare=partial(die_later, moments.uniform(0, 0.12)))
        assert killed.wait() in (-signal.SIGKILL, 0), killed.output
    train(run, *overrides)
    assert_same_run(run, undisturbed[name])


def test_signals_to_the_whole_group_save_and_exit_with_their_number(job, tmp_path, undisturbed):
    run = tmp_path / "run"
    for step, number in [(2, signal.SIGTERM), (5, signal.SIGINT), (8, signal.SIGUSR2), (12, signal.SIGTERM)]:
        send = partial(os.killpg, 0, number)
        stopped = job().train(run, *STATEFUL, WORKERS, prepare=partial(at_step, step, send))
        assert stopped.wait() == 128 + number, stopped.output
        assert f"saved after step {step}. Run the same command with run_dir={run}" in stopped.output
        assert "Traceback" not in stopped.output
        assert load_checkpoint(run / "last.ckpt")["global_step"] == step
    train(run, *STATEFUL)
    assert_same_run(run, undisturbed["bank and memory"])


def terminate_as_training_starts():
    before(Health, "on_train_start", lambda *_: signal.raise_signal(signal.SIGTERM))


def test_sigterm_while_lightning_sets_up_is_not_lost(job, tmp_path):
    stopped = job().train(tmp_path / "run", prepare=terminate_as_training_starts)
    assert stopped.wait() == 143, stopped.output
    assert load_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == 1


def test_a_launchers_own_handler_runs_after_the_save_and_may_let_the_run_go_on(tmp_path, undisturbed):
    saved = []
    previous = signal.signal(
        signal.SIGTERM, lambda *_: saved.append(load_checkpoint(tmp_path / "last.ckpt")["global_step"])
    )
    try:
        train(tmp_path, *STATEFUL, listeners=[lambda row: row["step"] == 3 and signal.raise_signal(15)])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert saved == [3]
    assert_same_run(tmp_path, undisturbed["bank and memory"])


def fill_disk(*_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def fill_disk_when_trained():
    before(Health, "on_train_end", fill_disk)


def test_a_failing_write_leaves_the_previous_checkpoint_whole_and_says_so(job, tmp_path, undisturbed):
    run = tmp_path / "run"
    for prepare, saved, says in [
        (partial(at_step, 6, fill_disk), 4, "The previous checkpoint is whole"),
        (fill_disk_when_trained, 12, "What it had saved is whole"),
    ]:
        failed = job().train(run, *STATEFUL, prepare=prepare)
        assert failed.wait() == 1, failed.output
        assert says in failed.output and "File too large" in failed.output
        assert "Traceback" not in failed.output and not list(run.glob(".*.partial"))
        assert torch.load(run / "last.ckpt", weights_only=True)["global_step"] == saved
    train(run, *STATEFUL)
    assert_same_run(run, undisturbed["bank and memory"])


def test_one_writer_at_a_time_and_none_is_held_up_by_orphaned_workers(job, tmp_path):
    run = tmp_path / "run"
    first = job().train(run, *ENDLESS, WORKERS)
    first.reaches(lambda: logged_steps(run) > 1)
    first.signal_group(signal.SIGSTOP)
    with pytest.raises(InputError, match="Another process is writing"):
        train(run, *ENDLESS)
    first.process.kill()
    first.wait()
    first.signal_group(0)  # raises unless the workers are still there
    train_until(2, run, *ENDLESS)
    assert logged_steps(run) == 2


def kill_a_worker():
    multiprocessing.active_children()[0].kill()


def test_a_worker_that_dies_ends_the_run_in_a_line(job, tmp_path):
    run = tmp_path / "run"
    # A second worker may print its own complaint about the tensor that nobody came for.
    failed = job().train(run, *ENDLESS, "trainer.workers=1", prepare=partial(at_step, 2, kill_a_worker))
    assert failed.wait() == 1
    assert "Lower trainer.workers" in failed.output and "Traceback" not in failed.output


def test_the_clock_writes_checkpoints_between_validations(job, tmp_path):
    run = tmp_path / "run"
    running = job().train(run, *ENDLESS, "trainer.checkpoint_minutes=0.002")
    running.reaches((run / "last.ckpt").exists)
    first = load_checkpoint(run / "last.ckpt")["global_step"]
    wait_for(lambda: load_checkpoint(run / "last.ckpt")["global_step"] > first)


def test_a_resumed_run_keeps_its_wandb_id(job, tmp_path):
    run = tmp_path / "run"
    stop = partial(at_step, 5, partial(signal.raise_signal, signal.SIGTERM))
    assert job().train(run, "logger=wandb", prepare=stop).wait() == 143
    assert job().train(run, "logger=wandb").wait() == 0
    logs = [path.name for path in run.glob("wandb/offline-*/*.wandb")]
    assert logs and set(logs) == {f"run-{RunFolder(run).record()['id']}.wandb"}
