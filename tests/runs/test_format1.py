"""Runs as the first release stored them. Never make `format1.zip` anew: change the code until it opens.

The archive holds made-up photos, a sparse backbone that compresses well, and two runs of `COMMAND`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from metriclab import evaluate, load
from metriclab.cli.main import main
from metriclab.experiments.config import compose_config
from metriclab.reports.pictures import read_pictures
from metriclab.runs.config import with_stored_defaults
from metriclab.runs.folder import RunFolder
from metriclab.training.checkpoint import load_checkpoint

COMMAND = [
    *("train", "data=folder", "data.root=photos", "data.image_size=16", "backbone=tiny"),
    *("backbone.weights=tiny.safetensors", "backbone.frozen=true", "head.dim=16", "miner=stochastic_class"),
    *("memory=16", "batch_size=8", "optimizer.lr=0.02", "trainer.max_steps=12", "trainer.val_every=4"),
    *("trainer.log_every=2", "trainer.accelerator=cpu", "trainer.precision=32"),
]
FINISHED, UNFINISHED = RunFolder(Path("finished")), RunFolder(Path("unfinished"))


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def test_the_model_gives_the_stored_embeddings_and_scores():
    with np.load(FINISHED.embeddings_file("test")) as stored:
        embeddings = load(FINISHED.path).embed([Path("photos", path) for path in stored["paths"]])
        np.testing.assert_allclose(embeddings, stored["embeddings"], atol=1e-4)
        assert evaluate(embeddings, stored["labels"])["map@r"] == pytest.approx(
            FINISHED.metrics()["test"]["map@r"]
        )


def test_the_finished_run_is_recognised(capsys):
    assert main([*COMMAND, "run_dir=finished"]) == 0
    assert "finished already" in capsys.readouterr().err
    assert main([*COMMAND, "seed=1", "run_dir=finished"]) == 2
    assert "differs from this one in seed: 0 → 1." in capsys.readouterr().err


def test_the_finished_run_can_be_reported_and_started_from():
    assert read_pictures(FINISHED) is not None
    assert main(["report", "finished", "-o", "report.html"]) == 0
    assert main([*COMMAND, "init_from=finished", "run_dir=new"]) == 0


def test_the_unfinished_run_resumes(capsys):
    before = UNFINISHED.curves()
    assert main([*COMMAND, "run_dir=unfinished", "trainer.keep_checkpoint=true"]) == 0
    assert "Resuming after step 4." in capsys.readouterr().err
    curves = UNFINISHED.curves()
    assert [row["step"] for row in curves] == [0, 2, 4, 6, 8, 10, 12] and curves[:3] == before[:3]
    optimizer = load_checkpoint(UNFINISHED.checkpoint)["optimizer_states"][0]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {12}


def test_settings_added_since_say_what_those_runs_did():
    config = UNFINISHED.config()
    assert (config["backbone"]["drop_tokens"], config["data"]["cache_tokens"]) == (0, False)
    resumed = with_stored_defaults(config, compose_config(config["overrides"]))
    assert (resumed["backbone"]["drop_tokens"], resumed["data"]["cache_tokens"]) == (0, False)


def test_a_run_of_a_recipe_keeps_what_the_recipe_was():
    """This archive has the records and curves of `experiment=cub_published` on the same photos."""
    shutil.unpack_archive(Path(__file__).with_name("format1_recipe.zip"), "published")
    run = RunFolder(Path("published"))
    before = [row["train/loss"] for row in run.curves() if row["step"]]
    run.curves_file.unlink()
    assert main(["train", *run.config()["overrides"]]) == 0
    assert [row["train/loss"] for row in run.curves() if row["step"]] == pytest.approx(before, rel=1e-3)
