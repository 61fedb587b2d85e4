"""What a command does with a `run_dir` that is not empty."""

import json
import shutil

import numpy as np
import pytest
import torch

from metriclab.cli.main import main
from metriclab.errors import InputError
from metriclab.runs.model import load_model
from metriclab.training.checkpoint import load_checkpoint
from tests.training.jobs import arguments, train, train_until

LAST = "data.val_fraction=0"  # keeps the trained weights, whatever they score


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "finished", LAST)
    train_until(7, folder / "unfinished", LAST)
    return folder


@pytest.fixture
def runs(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "moved")


def contents(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


def test_a_finished_run_is_only_printed(runs, capsys):
    before = contents(runs / "finished")
    assert main(["train", *arguments(runs / "finished", LAST, "trainer.workers=1", "logger=wandb")]) == 0
    printed = capsys.readouterr()
    assert printed.err.startswith("This run has finished already.\n") and "Kept step 12" in printed.out
    assert contents(runs / "finished") == before


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_another_config_is_refused_with_the_difference(runs, name):
    before = contents(runs / name)
    with pytest.raises(InputError, match=r"seed: 0 → 1; loss\.margin: \S+ → 0\.37") as refusal:
        train(runs / name, LAST, "seed=1", "loss.margin=0.37")
    assert ("init_from" in str(refusal.value)) == (name == "finished")
    assert contents(runs / name) == before


def test_data_may_move_but_not_change(tmp_path, capsys):
    def run(name, seed):
        vectors = np.random.default_rng(seed).normal(size=(60, 8))
        np.savez(tmp_path / name, embeddings=vectors, labels=np.arange(60) // 4)
        typed = ["data=vectors", f"data.root={tmp_path / name}", "trainer.max_steps=2", "batch_size=8"]
        return main(["train", *typed, f"run_dir={tmp_path / 'run'}"])

    assert [run("a.npz", 0), run("b.npz", 0), run("a.npz", 1)] == [0, 0, 2]
    assert "differs from this one in the data's contents" in capsys.readouterr().err


def test_a_new_run_starts_from_an_old_ones_weights(runs):
    still = [LAST, "seed=1", "optimizer.lr=0", "backbone.freeze_batch_norm=true", "trainer.max_steps=1"]
    new = train(runs / "new", *still, f"init_from={runs / 'finished'}")
    models = [load_model(folder).state_dict() for folder in (runs / "finished", new.path)]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    with pytest.raises(InputError, match="has not finished"):
        train(runs / "newer", f"init_from={runs / 'unfinished'}")


@pytest.mark.parametrize("name", [".", "notes.txt"])
def test_other_peoples_files_are_left_alone(tmp_path, name):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="neither a run nor an empty folder"):
        train(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["finished/run.json", "finished/metrics.json", "unfinished/last.ckpt"])
def test_a_newer_format_is_refused(runs, capsys, name):
    path = runs / name
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    else:
        torch.save(load_checkpoint(path) | {"format": 99}, path)
    before = contents(path.parent)
    assert main(["train", *arguments(path.parent, LAST)]) == 2
    assert f"{path} has format 99, and this metriclab reads up to 2." in capsys.readouterr().err
    assert contents(path.parent) == before


@pytest.mark.parametrize("name", ["run.json", "config.yaml", "last.ckpt"])
@pytest.mark.parametrize("content", [b"", b"{\xff\x00 ["])
def test_a_damaged_file_is_named(runs, name, content):
    (runs / "unfinished" / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        train(runs / "unfinished", LAST)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_checkpoint_cannot_run_code(tmp_path):
    torch.save({"format": 1, "step": Touches(tmp_path / "touched")}, tmp_path / "last.ckpt")
    with pytest.raises(InputError, match="damaged"):
        load_checkpoint(tmp_path / "last.ckpt")
    assert not (tmp_path / "touched").exists()
