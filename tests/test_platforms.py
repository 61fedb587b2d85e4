"""What differs on macOS, on Windows, in a container and on a cluster, imitated on whatever system this is."""

import io
import os
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import metriclab
from metriclab.cli.main import main
from metriclab.models.batches import infer
from metriclab.reports.paths import without_folders
from metriclab.storage import atomic_write

QUICK = ["trainer.max_steps=2", "trainer.accelerator=cpu", "batch_size=8"]
LABEL = "猫→é"


def python(code, folder, *options, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(metriclab.__file__).parents[1])} | variables
    command = [sys.executable, *options, "-c", code]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done


def test_on_macos_a_default_run_and_its_report_spawn_their_workers_and_load_no_faiss(tmp_path):
    code = f"""
import multiprocessing, sys
import metriclab.experiments.run, timm, torch._dynamo  # libraries must see the real system as they load
from metriclab.cli.main import main

sys.platform = "darwin"
multiprocessing.set_start_method("spawn")
assert main(["train", *{QUICK}, "trainer.workers=1", "run_dir=run"]) == 0
assert main(["report", "run"]) == main(["report", "run", "-o", "run.html"]) == 0
assert not [name for name in sys.modules if "faiss" in name]
"""
    assert b"MAP@R" in python(code, tmp_path).stdout


def test_no_command_depends_on_the_systems_encoding(tmp_path):
    random = np.random.default_rng(0)
    for label, take in np.ndindex(16, 4):
        (folder := tmp_path / LABEL / f"{LABEL}{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(24, 24, 3), dtype=np.uint8)).save(folder / f"{take}.png")
    rows = "".join(f"{row % 2 + row / 99},{row % 7},{LABEL}{row % 2}\n" for row in range(40))
    (tmp_path / "t.csv").write_text(f"a,b,{LABEL}\n{rows}", encoding="utf-8")
    data, run = ["data=folder", f"data.root={LABEL}", "backbone=tiny", *QUICK], f"{LABEL}-sweep/seed=0"
    commands = [
        ["check", *data],
        ["train", *data, "--cfg"],
        ["train", "-m", *data, "seed=0,1", f"run_dir={LABEL}-sweep"],
        ["report", f"{LABEL}-sweep", "-o", f"{LABEL}.md"],
        ["report", run, "-o", f"{LABEL}.html"],
        ["evaluate", f"{run}/test.npz", "--per-class", "classes.csv"],
        ["embed", run, LABEL, "-o", f"{LABEL}.npz"],
        ["index", run, LABEL, "-o", f"{LABEL}.index"],
        ["search", f"{LABEL}.index", f"{LABEL}/{LABEL}0/0.png"],
        ["fit", "lmnn", "t.csv", "--target", LABEL, "--apply", "t.csv", "-o", f"{LABEL}.csv"],
    ]
    code = f"from metriclab.cli.main import main\nfor words in {commands!a}: assert main(words) == 0, words"
    done = python(code, tmp_path, "-X", "warn_default_encoding", PYTHONIOENCODING="ascii")
    assert LABEL.encode("ascii", "backslashreplace") in done.stdout
    unnamed = re.findall(rf"{re.escape(metriclab.__path__[0])}.*EncodingWarning.*\n.*", done.stderr.decode())
    assert not [warning for warning in unnamed if "json.dumps" not in warning]  # JSON is ASCII


def test_the_encoding_that_was_asked_for_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("METRICLAB_CACHE", str(tmp_path / LABEL))
    monkeypatch.setattr(
        sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252", write_through=True)
    )
    assert main(["cache"]) == 0
    assert r"\u732b\u2192é" in printed.getvalue().decode("cp1252")


@pytest.mark.parametrize(("refusals", "content"), [(3, b"new"), (99, b"old")])
def test_on_windows_a_write_waits_for_a_reader_but_not_for_ever(tmp_path, monkeypatch, refusals, content):
    (path := tmp_path / "sweep.json").write_bytes(b"old")
    replace, pauses = Path.replace, []

    def replace_unless_open(source, target):
        if len(pauses) < refusals:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    monkeypatch.setattr("metriclab.storage.time", SimpleNamespace(sleep=pauses.append))
    with (
        pytest.raises(PermissionError) if content == b"old" else nullcontext(),
        atomic_write(path) as scratch,
    ):
        scratch.write_bytes(b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]


@pytest.mark.parametrize("reaped", [True, False])
def test_a_worker_ends_with_its_parent_though_getppid_stays_as_on_windows(reaped):
    code = """
import os, sys, threading
from metriclab.experiments.processes import exit_with

os.getppid = lambda: int(sys.argv[1])
exit_with(int(sys.argv[1]))
print("watching", flush=True)
threading.Event().wait(300)
"""
    with (
        subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent,
        subprocess.Popen([sys.executable, "-c", code, str(parent.pid)], stdout=subprocess.PIPE) as worker,
    ):
        assert worker.stdout.readline().strip() == b"watching"
        parent.kill()
        if reaped:
            parent.wait()
        assert worker.wait() == 1


def test_loops_are_compiled_where_neither_the_package_nor_the_home_can_be_written(tmp_path):
    package = shutil.copytree(
        metriclab.__path__[0], tmp_path / "metriclab", ignore=lambda *_: ["__pycache__"]
    )
    for folder in list(package.glob("**/")):
        (folder / "__pycache__").touch()  # a file in a folder's place stops root too, unlike a mode
    (home := tmp_path / "home").touch()
    code = """
import metriclab.models.winograd_tiles
from metriclab.estimators import LMNN

assert LMNN(1).fit([[0, 0], [0, 2], [1, 0], [1, 2]], [0, 0, 1, 1]).transform([[0, 1]]).shape == (1, 2)
"""
    python(code, tmp_path, HOME=str(home), XDG_CACHE_HOME=str(home), NUMBA_CACHE_DIR="")
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.posix
@pytest.mark.parametrize("command", [["train", "-m", "seed=0,1"], ["tune", "tune.trials=2"]])
@pytest.mark.parametrize("accelerator", ["gpu", "cuda"])
def test_jobs_for_accelerators_are_sent_to_slurm_from_a_node_without_one(
    tmp_path, monkeypatch, capsys, vectors, command, accelerator
):
    monkeypatch.chdir(tmp_path)
    for name in ("sbatch", "srun"):
        Path(name).write_text('#!/bin/sh\necho "the queue is closed" >&2\nexit 1\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    hardware = [f"trainer.accelerator={accelerator}", "trainer.devices=2", "trainer.precision=bf16-mixed"]
    assert main([*command, *vectors, *hardware, "hydra/launcher=slurm", "run_dir=out"]) == 1
    assert "the queue is closed" in capsys.readouterr().err.splitlines()[-1]


def test_printed_settings_can_be_read_back_in_any_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii", write_through=True))
    assert main(["train", f"run_dir={LABEL}", "--cfg"]) == 0
    assert yaml.safe_load(printed.getvalue())["run_dir"] == LABEL


def test_a_report_hides_a_home_that_is_spelled_as_on_windows(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("C:/Users/Jo Private"))
    for path in (r"C:\Users\Jo Private\x\a.csv", r"C:\\Users\\Jo Private\\x\\a.csv"):
        assert without_folders(f"No file {path}") == "No file .../a.csv"


def test_a_library_outside_the_environment_is_not_the_users_own_code(tmp_path, monkeypatch, train, vectors):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "elsewhere.py").write_text("from torch.optim import AdamW")
    monkeypatch.syspath_prepend(folder)
    assert not train(*vectors, "trainer.max_steps=2", "optimizer._target_=elsewhere.AdamW").config()["code"]


def test_inference_on_cuda_turns_tf32_off_and_nothing_else(monkeypatch):
    cudnn = torch.backends.cudnn

    class Settings(torch.nn.Module):
        def forward(self, batch=None):
            return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.benchmark, cudnn.deterministic

    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(cudnn, "deterministic", True)
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", "ieee")  # after this, torch's older flags raise
    batch = SimpleNamespace(device=torch.device("cpu"), is_cuda=True)
    assert infer(Settings(), batch, torch.float32) == ("ieee", "ieee", True, True)
    assert Settings()() == ("tf32", "ieee", True, True)
