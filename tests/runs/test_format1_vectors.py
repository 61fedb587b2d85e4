"""A sweep, a study and runs that were cut off, as format 1 stored them. Never make the archive anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from metriclab.cli.main import main
from metriclab.reports.comparison import compare
from metriclab.runs.folder import RunFolder

COMMON = [
    *("data=vectors", "data.root=v.npz", "batch_size=16", "trainer.max_steps=12", "trainer.val_every=4"),
    *("trainer.log_every=2", "trainer.accelerator=cpu", "trainer.precision=32"),
]
CUT_OFF = {
    "adamw": "miner=stochastic_class memory=16 optimizer.lr=0.05",
    "sgd": "optimizer=sgd loss=proxy_anchor scheduler=constant optimizer.head_lr=0.1",
}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format1_vectors.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def fingerprints(folder):
    return {RunFolder(path.parent).record()["fingerprint"] for path in Path(folder).rglob("run.json")}


@pytest.mark.parametrize("name", CUT_OFF)
def test_a_run_that_was_cut_off_ends_as_its_release_would_have_ended_it(name, capsys):
    assert main(["train", *COMMON, *CUT_OFF[name].split(), f"run_dir={name}_cut"]) == 0
    assert "Resuming after step 8." in capsys.readouterr().err
    cut, whole = RunFolder(Path(f"{name}_cut")), RunFolder(Path(f"{name}_whole"))
    for ours, theirs in zip(cut.curves(), whole.curves(), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(*(load_file(run.path / "model.safetensors") for run in (cut, whole)))
    assert cut.metrics()["test"] == pytest.approx(whole.metrics()["test"])


def test_a_sweep_grows_on_its_own_split_and_keeps_its_finished_jobs():
    before = {path: path.read_bytes() for path in Path("sweep").glob("*/*")}
    assert main(["train", "-m", *COMMON, "loss=contrastive,arcface", "seed=0,1", "run_dir=sweep"]) == 0
    names = [job["name"] for job in json.loads(Path("sweep/sweep.json").read_text())["jobs"]]
    assert sorted(names) == [
        f"loss={loss}{seed}" for loss in ("arcface", "contrastive") for seed in ("", ",seed=1")
    ]
    assert all(path.read_bytes() == content for path, content in before.items())
    (table,) = compare([Path("sweep")]).tables
    assert [len(row.runs) for row in table.rows] == [2, 2, 2]


def test_a_study_goes_on_and_its_best_settings_still_compose():
    assert main(["train", "--config-dir", "study/configs", "experiment=tuned_weighted_triplet"]) == 0
    before = Path("study/loss=weighted_triplet/trials.csv").read_text()
    assert (
        main(["tune", *COMMON, "miner=stochastic_class", "tune.trials=3", "tune.seeds=2", "run_dir=study"])
        == 0
    )
    after = Path("study/loss=weighted_triplet/trials.csv").read_text()
    assert after.startswith(before) and len(after.splitlines()) == 4
    assert len(fingerprints("study")) == 1
    assert [len(row.runs) for row in compare([Path("study")]).tables[0].rows] == [2, 2]
