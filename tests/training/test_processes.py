"""`trainer.devices=2` as users start it: alone, in a sweep, and through torchrun."""

import json
import os
import signal
import subprocess
from functools import partial

import pytest
import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port

from metriclab.cli.main import main
from metriclab.errors import RunError
from metriclab.experiments import processes
from metriclab.runs.folder import RunFolder
from metriclab.training.checkpoint import load_checkpoint
from tests.training.jobs import ENDLESS, LOOPBACK, arguments, before, logged_steps, train, wait_for

TWO = "trainer.devices=2"
PLAIN = ["optimizer=sgd", "optimizer.lr=0.01", "backbone.freeze_batch_norm=true", "trainer.max_steps=4"]
FAULTY_LOSS = """
import os
from metriclab.losses import WeightedTripletLoss

class Faulty(WeightedTripletLoss):
    calls = 0

    def score(self, batch, miner=None):
        self.calls += 1
        if self.calls == 3 and os.environ["RANK"] == "1":
            raise ZeroDivisionError("only here")
        return super().score(batch, miner)
"""


def note_ranks(path):
    before(processes, "_attend", lambda ranks, *_: path.write_text(json.dumps([rank.pid for rank in ranks])))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def assert_close_weights(left, right):
    states = [load_checkpoint(RunFolder(folder).checkpoint)["state_dict"] for folder in (left, right)]
    torch.testing.assert_close(*states, rtol=1e-5, atol=1e-5)


def test_ranks_end_together_whoever_is_stopped_or_killed(job, tmp_path):
    run, pids = tmp_path / "run", tmp_path / "pids"

    def started():
        steps = logged_steps(run)
        running = job().train(run, *ENDLESS, TWO, "trainer.workers=1", prepare=partial(note_ranks, pids))
        running.reaches(lambda: logged_steps(run) > steps + 1)
        return running, json.loads(pids.read_text())

    running, ranks = started()
    running.signal_group(signal.SIGINT)
    assert running.wait() == 130, running.output
    step = load_checkpoint(run / "last.ckpt")["global_step"]
    assert running.output.splitlines()[-1].startswith(f"Asked to stop, and saved after step {step}.")
    assert step == logged_steps(run) and not any(map(is_running, ranks))

    running, ranks = started()
    os.kill(ranks[1], signal.SIGKILL)
    assert running.wait() == 1
    assert f"Resuming after step {step}." in running.output.splitlines()
    assert running.output.splitlines()[-1].startswith("error: Rank 1 was ended by SIGKILL")
    assert not any(map(is_running, ranks))

    running, ranks = started()
    running.process.kill()
    wait_for(lambda: not any(map(is_running, ranks)))


def test_an_error_on_one_rank_is_the_one_reported(tmp_path, monkeypatch, capfd):
    (tmp_path / "faulty.py").write_text(FAULTY_LOSS)
    monkeypatch.syspath_prepend(tmp_path)
    rows = []
    with pytest.raises(RunError, match=r"(?s)^Rank 1 failed:.*ZeroDivisionError: only here$"):
        train(tmp_path / "run", TWO, "loss._target_=faulty.Faulty", listeners=[rows.append])
    assert rows == RunFolder(tmp_path / "run").curves() and [row["step"] for row in rows] == [0, 1, 2]
    printed = "".join(capfd.readouterr())
    assert "Traceback" not in printed and "Warning" not in printed


def test_each_job_of_a_sweep_has_ranks_of_its_own(tmp_path, capfd):
    sweep = tmp_path / "sweep"
    assert main(["train", "-m", *arguments(sweep, *PLAIN, TWO, "optimizer.head_lr=0.1,1e38")]) == 1
    printed = "".join(capfd.readouterr())
    assert printed.count("on 2 × cpu") == 2 and "Traceback" not in printed
    jobs = {job["status"]: job for job in json.loads((sweep / "sweep.json").read_text())["jobs"]}
    assert "NaN or infinite at step" in jobs["failed"]["reason"]
    alone = train(tmp_path / "alone", *PLAIN, "optimizer.head_lr=0.1")
    assert_close_weights(sweep / jobs["finished"]["name"], alone.path)


def test_torchrun_joins_two_nodes(job, tmp_path):
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}"]
    nodes = [
        job().python(
            *("-m", "torch.distributed.run", *meeting, "--local-addr=127.0.0.1", f"--node-rank={node}"),
            *("-m", "metriclab", "train", *arguments(tmp_path / "run", *PLAIN, "trainer.num_nodes=2")),
            environment=LOOPBACK,
        )
        for node in (0, 1)
    ]
    assert [node.wait() for node in nodes] == [0, 0], [node.output for node in nodes]
    for text in ("on 2 × cpu", "Run folder:"):
        assert [node.output.count(text) for node in nodes] == [1, 0]
    assert_close_weights(tmp_path / "run", train(tmp_path / "alone", *PLAIN).path)
