import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock

from metriclab.choices import BUILT_IN
from metriclab.cli.main import main
from metriclab.experiments.config import compose_config
from metriclab.experiments.sweeps import grid
from metriclab.experiments.sweeps.launching import Launcher
from metriclab.experiments.sweeps.planning import folder_name, plan
from metriclab.runs.folder import RunFolder


@pytest.fixture
def small(tmp_path, monkeypatch):
    """Overrides for runs of a fraction of a second, in a working directory of their own."""
    monkeypatch.chdir(tmp_path)
    random, labels = np.random.default_rng(0), np.repeat(np.arange(40), 6)
    np.savez("a, b.npz", embeddings=random.normal(size=(240, 8)) + labels[:, None] % 7, labels=labels)
    return ["data=vectors", "data.root=a, b.npz", "trainer.max_steps=4", "batch_size=16", "run_dir=out"]


def listed(folder="out"):
    return {job["name"]: job for job in json.loads(Path(folder, "sweep.json").read_text())["jobs"]}


def statuses(folder="out"):
    return {name: job["status"] for name, job in listed(folder).items()}


def planned(*overrides, config_dir=None):
    return plan(overrides, config_dir, "train", lambda job, draft: None)


def test_a_grid_runs_each_pairing_that_has_a_meaning_and_prints_its_table(small, capsys):
    assert (
        main(["train", *small, "-m", "loss=contrastive,normalized_softmax", "miner=auto,hard", "seed=3"]) == 0
    )
    assert statuses() == {
        "loss=contrastive,miner=auto,seed=3": "finished",
        "loss=contrastive,miner=hard,seed=3": "finished",
        "loss=normalized_softmax,miner=auto,seed=3": "finished",
        "loss=normalized_softmax,miner=hard,seed=3": "skipped",
    }
    skipped = listed()["loss=normalized_softmax,miner=hard,seed=3"]
    assert skipped["overrides"] == ["loss=normalized_softmax", "miner=hard"]
    assert "scores classes" in skipped["reason"]
    config = RunFolder(Path("out/loss=normalized_softmax,miner=auto,seed=3")).config()
    assert (config["choices"]["loss"], config["seed"]) == ("normalized_softmax", 3)
    assert "MAP@R" in capsys.readouterr().out


def test_a_job_that_repeats_another_is_skipped():
    first, second = planned(f"miner=auto,{compose_config()['choices']['miner']}")
    assert (first.status, second.status, second.reason) == (
        "pending",
        "skipped",
        "It is the same as miner=auto.",
    )


def test_a_config_lists_the_overrides_that_give_it_back():
    values = {"run_dir": "a, 'b'", "loss.margin": 1e-05, "logger.name": "x=[1], ${y}", "score_test": False}
    config = planned("seed=4", "logger=wandb", "loss.margin=1")[0].draft.with_values(values).resolve()
    again = compose_config(config["overrides"])
    assert sorted(again.pop("overrides")) == sorted(config.pop("overrides"))
    assert again == config


def test_a_job_gives_the_weights_of_the_same_run_alone(small):
    small += ["optimizer.lr=0.05", "data.val_fraction=0"]
    assert main(["train", "-m", *small, "seed=0,1"]) == 0
    assert main(["train", *small[:4], *small[5:], "seed=1", "run_dir=alone"]) == 0
    first, second, alone = (
        Path(run, "model.safetensors").read_bytes() for run in ("out/seed=0", "out/seed=1", "alone")
    )
    assert first != second == alone


def test_a_larger_grid_reuses_finished_jobs_and_a_changed_one_is_refused(small, monkeypatch, capsys):
    assert main(["train", "-m", *small, "loss.margin=0.1,0.3"]) == 0
    started, run = [], grid.run_experiment
    monkeypatch.setattr(grid, "run_experiment", lambda config: started.append(config["seed"]) or run(config))
    assert main(["train", "-m", *small, "loss.margin=0.1,0.3", "seed=0,1"]) == 0
    assert started == [1, 1]
    assert list(statuses().values()) == ["finished"] * 4

    before = listed()
    assert main(["train", "-m", *small, "loss.margin=0.1,0.3", "per_class=2"]) == 2
    assert "per_class: 4 → 2" in capsys.readouterr().err
    assert listed() == before


def test_failed_jobs_keep_their_reasons_and_are_tried_again(small, monkeypatch):
    run = grid.run_experiment
    command = ["train", "-m", *small, "seed=0,1"]
    with monkeypatch.context() as patch:
        patch.setattr(grid, "run_experiment", lambda config: 1 / config["seed"] and run(config))
        assert main(command) == 1
    assert statuses() == {"seed=0": "failed", "seed=1": "finished"}
    assert "Traceback" in listed()["seed=0"]["reason"]
    assert main(command) == 0
    assert [(job["status"], job["reason"]) for job in listed().values()] == [("finished", None)] * 2

    assert main(["train", "-m", *small, "loss.margin=-1,0.2", "run_dir=other"]) == 1
    reason = listed("other")["loss.margin=-1"]["reason"]
    assert "margin" in reason and "Traceback" not in reason


def test_an_interrupted_sweep_resumes_its_job(small, monkeypatch, capsys):
    def interrupt(row):
        if row["step"] == 3:
            signal.raise_signal(signal.SIGINT)

    run = grid.run_experiment
    with monkeypatch.context() as patch:
        patch.setattr(grid, "run_experiment", lambda config: run(config, [interrupt]))
        with pytest.raises(SystemExit, match="130"):
            main(["train", "-m", *small, "seed=0,1"])
    assert set(statuses().values()) == {"pending"}
    assert "run_dir=out/seed=0 to go on" in capsys.readouterr().err
    assert main(["train", "-m", *small, "seed=0,1", "run_dir=out/seed=0"]) == 0
    assert "Resuming after step 3" in capsys.readouterr().err
    assert statuses() == {"seed=0": "finished", "seed=1": "finished"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["loss=contrastive,lmn"], "Did you mean 'lmnn'"),
        (["loss=contrastive,normalized_softmax", "loss.margin=1"], "In the job loss=normalized_softmax"),
        (["batch_size=16,many"], "batch_size must be"),
        (["loss=normalized_softmax", "miner=random,hard"], "No job of this sweep can run"),
        (["seed=range(1000000000)"], "1,000 values"),
        (["seed=range(100)", "per_class=range(2,22)"], "2,000 jobs"),
        (["loss.margin=interval(0,1)"], "metriclab tune"),
        (["loss=glob(*)"], "Cannot sweep"),
        (["hydra.sweep.dir=elsewhere"], "run_dir names the folder"),
        (["run_dir=."], "neither a sweep nor an empty folder"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(small, overrides, message, capsys):
    assert main(["train", "-m", *small, *overrides]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["a, b.npz"]


def test_data_that_no_job_can_read_is_bad_input(small, capsys):
    Path("empty.npz").touch()
    assert main(["train", "-m", *small, "seed=0,1", "data.root=empty.npz"]) == 2
    assert "empty.npz" in capsys.readouterr().err.splitlines()[-1]


def test_a_launcher_without_a_sweep_is_refused(small, capsys):
    assert main(["train", *small, "hydra/launcher=joblib"]) == 2
    assert "Add -m" in capsys.readouterr().err


def test_a_newer_sweep_is_refused(small, capsys):
    Path("out").mkdir()
    Path("out/sweep.json").write_text('{"format": 2}')
    assert main(["train", "-m", *small]) == 2
    assert "Upgrade" in capsys.readouterr().err


def test_folder_names_are_safe_and_distinct():
    values = ["[1,2]", "[1, 2]", "(1,2)", "../..", "/", "é", "è", "a" * 300, "a" * 301, "a.", "a"]
    names = [folder_name([f"key={value}"]) for value in values]
    assert len(set(names)) == len(values)
    assert all(Path(name).name == name and name.isascii() and len(name) < 160 for name in names)


def test_an_experiment_file_defines_a_grid_and_typed_values_win(small):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/grid.yaml").write_text(
        "# @package _global_\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {seed: '0,1,2', loss.margin: '0.1,0.2'}}}\n"
    )
    assert len(planned("experiment=grid", config_dir=Path("mine"))) == 6
    assert main(["train", "-cd", "mine", *small, "experiment=grid", "seed=5"]) == 0
    assert statuses() == {"seed=5,loss.margin=0.1": "finished", "seed=5,loss.margin=0.2": "finished"}


def test_wandb_runs_are_grouped_by_sweep_and_named_for_what_varies(small, monkeypatch):
    loggers = []
    monkeypatch.setattr(grid, "run_experiment", lambda config: loggers.append(config["logger"]))
    grid.run_sweep([*small, "logger=wandb", "seed=0,1"])
    grid.run_sweep([*small, "logger=wandb", "logger.group=mine", "seed=2"])
    assert [(logger["group"], logger["name"]) for logger in loggers] == [
        *(("out", "seed=0"), ("out", "seed=1"), ("mine", "seed=2"))
    ]


def test_side_by_side_jobs_share_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(Launcher, "_launch", lambda self, tasks, *_: [task() for task in tasks])
    launcher = Launcher.of(planned("hydra/launcher=joblib", "hydra.launcher.n_jobs=4"), "train")
    for tasks, threads in [(2, "4"), (9, "2")]:
        assert set(launcher.run([lambda: os.environ["OMP_NUM_THREADS"]] * tasks, tmp_path)) == {threads}


@pytest.mark.posix
def test_joblib_runs_jobs_side_by_side_and_they_die_with_the_sweep(small):
    small += ["trainer.max_steps=600", "trainer.val_every=20", "seed=0,1", "run_dir=Vögel (2024), ${x}'s"]
    runs = [Path("Vögel (2024), ${x}'s", f"seed={seed}") for seed in (0, 1)]
    # Checkpoints are kept, since one job may finish before the other has begun.
    command = ["train", "-m", *small, "trainer.keep_checkpoint=true", "hydra/launcher=joblib"]
    with subprocess.Popen(
        [sys.executable, "-m", "metriclab", *command, "hydra.launcher.n_jobs=2"]
    ) as process:
        while process.poll() is None and not all((run / "last.ckpt").exists() for run in runs):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    for run in runs:
        with FileLock(run / ".lock", timeout=60):
            pass
    assert not all(RunFolder(run).finished for run in runs)

    assert main([*command, "hydra.launcher.n_jobs=1"]) == 0
    assert statuses(runs[0].parent) == {"seed=0": "finished", "seed=1": "finished"}


@pytest.mark.posix
def test_a_killed_worker_fails_only_the_jobs_that_were_running(small, monkeypatch):
    def run_job(folder, name, *_):
        if name == "seed=0":
            os.kill(os.getpid(), signal.SIGKILL)
        elif name == "seed=1":
            time.sleep(60)
        folder.mark(name, "finished")

    monkeypatch.setattr(grid, "_run_job", run_job)
    outcome = grid.run_sweep([*small, "seed=0,1,2", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"])
    assert [job.status for job in outcome.jobs] == ["failed", "failed", "finished"]
    assert "killed" in outcome.jobs[0].reason and not outcome.bad_input


def test_the_command_that_a_wandb_agent_builds(small):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

    from metriclab.experiments.dashboards import final_scores

    search = yaml.safe_load((BUILT_IN / "wandb_sweep.yaml").read_text())
    drawn = {"optimizer.lr": 3.5e-05, "loss.margin": 0.123, "miner": "semi_hard"}
    assert drawn.keys() == search["parameters"].keys()
    macros = create_sweep_command_args({"args": {name: {"value": value} for name, value in drawn.items()}})
    env, program, *words, last = create_sweep_command(search["command"])
    assert (env, program) == ("${env}", "metriclab")
    for miner in search["parameters"]["miner"]["values"]:
        compose_config([*words[1:], f"miner={miner}"])

    words = [word for word in words if word not in ("data=glyphs", "logger=wandb")]
    assert main([*words, *small, *macros[last[2:-1]]]) == 0
    run = RunFolder(Path("out"))
    assert (run.config()["optimizer"]["lr"], run.config()["loss"]["margin"]) == (3.5e-05, 0.123)
    assert search["metric"]["name"] in final_scores(run)
    assert run.metrics()["test"] is None
