import json
import os
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from metriclab.cli.main import main

pytest.importorskip("submitit")


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.repeat(np.arange(40), 6)
    np.savez("v.npz", embeddings=np.random.default_rng(0).normal(size=(240, 8)), labels=labels)
    return ["data=vectors", "data.root=v.npz", "batch_size=16", "data.val_fraction=0"]


@pytest.mark.posix
def test_a_pre_empted_job_is_requeued_and_ends_with_the_same_weights(small):
    small += ["trainer.max_steps=600", "trainer.val_every=50", "seed=0"]
    over = threading.Event()

    def pre_empt():
        while not over.wait(0.01):
            if Path("out/seed=0/last.ckpt").exists():
                children = psutil.Process().children(recursive=True)
                (job,) = [
                    child
                    for child in children
                    if child.status() != "zombie" and "submitit.core._submit" in child.cmdline()
                ]
                return job.send_signal(signal.SIGUSR2)
        return None

    threading.Thread(target=pre_empt).start()
    try:
        assert main(["train", "-m", *small, "run_dir=out", "hydra/launcher=submitit_local"]) == 0
    finally:
        over.set()
    logs = "".join(path.read_text() for path in Path("out/.submitit").glob("*/*_log.*"))
    assert "preempted" in logs and "Requeued" in logs and "Resuming after step" in logs

    assert main(["train", *small, "run_dir=alone"]) == 0
    for name in ("model.safetensors", "curves.csv"):
        assert Path("out/seed=0", name).read_bytes() == Path("alone", name).read_bytes()


@pytest.mark.posix
def test_the_slurm_config_makes_one_array_and_a_refusal_is_one_line(small, monkeypatch, capsys):
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text('#!/bin/sh\ncp "$1" sent.sh\necho "invalid partition" >&2\nexit 1\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    launcher = ["hydra/launcher=slurm", "hydra.launcher.partition=gpu", "trainer.accelerator=cpu"]
    assert main(["train", "-m", *small, *launcher, "trainer.devices=2", "seed=0,1,2", "run_dir=out"]) == 1
    assert "invalid partition" in capsys.readouterr().err.splitlines()[-1]
    script = Path("sent.sh").read_text()
    for option in (
        "array=0-2%3",
        "partition=gpu",
        "gpus-per-node=2",
        "ntasks-per-node=1",
        "signal=USR2@120",
        "job-name=out",
    ):
        assert f"#SBATCH --{option}\n" in script
    assert {job["status"] for job in json.loads(Path("out/sweep.json").read_text())["jobs"]} == {"pending"}
