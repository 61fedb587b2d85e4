"""A researcher's own parts in a run, as objects and as configs."""

import csv
import sys
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_metric_learning import losses, miners
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.transforms import v2

import metriclab
from metriclab.cli.main import main
from metriclab.errors import InputError
from metriclab.reports.comparison import compare
from metriclab.runs.config import flatten
from metriclab.runs.folder import RunFolder
from tests.training import jobs
from tests.training.jobs import STATEFUL, Crash, assert_same_run, train_until

GLYPHS = {"data.classes": 30, "data.per_class": 6, "batch_size": 16, "trainer.max_steps": 6}
LOSS = """
from helper import SCALE

class Spread:
    def __call__(self, embeddings, labels):
        return -(SCALE * embeddings @ embeddings.T).log_softmax(1)[labels[:, None] == labels].mean()
"""


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def npz(vectors):
    return vectors[1].partition("=")[2]


@pytest.fixture
def mine(tmp_path):
    def write(name, text):
        (path := tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    return write


def gain(run):
    return run.metrics()["test"]["map@r"] - run.metrics()["baseline"]["map@r"]


def test_names_train_as_the_command_does(npz, vectors, train):
    overrides = {"trainer.max_steps": 9, "trainer.precision": 32, "loss.margin": 0.3, "evaluator.ks": [1, 3]}
    run = metriclab.train(npz, loss="arcface", seed=2, overrides=overrides)
    typed = train(
        *vectors, "loss=arcface", "seed=2", "trainer.max_steps=9", "loss.margin=0.3", "evaluator.ks=[1,3]"
    )
    assert (run.curves(), run.metrics()) == (typed.curves(), typed.metrics())


def test_every_part_can_be_an_object(npz):
    torch.manual_seed(0)
    network, seen = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 16)), []

    class Watch(Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.append((type(trainer.optimizers[0]), trainer.gradient_clip_val))

    before = network[0].weight.clone()
    run = metriclab.train(
        npz,
        backbone=network,
        head=nn.Identity(),
        loss=losses.TripletMarginLoss(),
        miner=miners.MultiSimilarityMiner(),
        optimizer=partial(torch.optim.RMSprop, lr=3e-3),
        scheduler=partial(torch.optim.lr_scheduler.StepLR, step_size=70),
        callbacks=[Watch(), ModelCheckpoint(monitor="val/map@r", mode="max")],
        logger=CSVLogger("logs"),
        overrides={"trainer.max_epochs": 10, "trainer.gradient_clip_val": 1, "trainer.inference_mode": False},
    )
    assert gain(run) > 0.15 and not torch.equal(network[0].weight, before)
    assert seen == [(torch.optim.RMSprop, 1)] * 10
    assert run.curves()[-1]["train/lr"] == pytest.approx(3e-4)
    with next(run.path.parents[1].glob("logs/**/metrics.csv")).open() as file:
        assert {"train/loss", "val/map@r", "test/map@r"} <= set(next(csv.reader(file)))
    assert list(run.path.parents[1].glob("logs/**/*.ckpt"))


@pytest.mark.parametrize("whole", [True, False], ids=["one data set", "a data module"])
def test_torch_data_sets_train_and_are_scored(whole, npz):
    x, y = (torch.tensor(np.load(npz)[name]) for name in ("embeddings", "labels"))
    parts = [TensorDataset(x[rows].float(), y[rows]) for rows in (y < 50, (y >= 50) & (y < 65), y >= 65)]
    data = TensorDataset(x.float(), y) if whole else metriclab.MetricDataModule(*parts, batch_size=32)
    run = metriclab.train(data, overrides={"optimizer.lr": 0.02, "trainer.max_steps": 50})
    assert gain(run) > 0.15 and not run.metrics()["test_classes_seen"]
    if not whole:
        assert (run.metrics()["test"]["queries"], run.config()["batch_size"]) == (150, 32)


def test_a_plain_module_by_config_trains_on_photos(mine, few_glyphs, tmp_path):
    mine("backbone/mine.yaml", "_target_: plain_network.Net\nwidth: 12\n")
    mine("head/mine.yaml", "_target_: torch.nn.Linear\nin_features: auto\nout_features: 5\n")
    mine(
        "plain_network.py",
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self, width):\n"
        "        super().__init__()\n"
        "        self.convolution = nn.Conv2d(3, width, 16, 16)\n"
        "    def forward(self, images):\n"
        "        return self.convolution(images).view(len(images), -1)\n",
    )
    command = ["train", "--config-dir", "mine", "backbone=mine", "head=mine", "loss=arcface", *few_glyphs]
    assert main([*command, "run_dir=first"]) == 0
    assert np.load("first/test.npz")["embeddings"].shape[1] == 5
    assert main([*command, "init_from=first", "+backbone.frozen=true", "run_dir=second"]) == 0
    assert main([*command, "+backbone.widht=3"]) == 2


def test_a_transform_is_seeded_whatever_the_workers_and_may_not_normalise():
    transform = v2.Compose([v2.RandomRotation(30), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    plain = metriclab.train(overrides=GLYPHS)
    alone, shared = (
        metriclab.train(transform=transform, overrides=GLYPHS | {"trainer.workers": n}) for n in (0, 2)
    )
    assert alone.curves() == shared.curves() != plain.curves()
    with pytest.raises(InputError, match="Take Normalize out"):
        metriclab.train(transform=v2.Compose([transform, v2.Normalize([0.5], [0.1])]), overrides=GLYPHS)


def test_a_distance_of_ones_own_ranks_validation_and_test(npz):
    def city_block(anchors, references):
        return torch.cdist(anchors, references, p=1)

    run = metriclab.train(npz, distance=city_block, overrides={"optimizer.lr": 0.02, "trainer.max_steps": 30})
    with np.load(run.embeddings_file("test")) as test:
        distances = city_block(*[torch.tensor(test["embeddings"])] * 2)
        assert metriclab.evaluate(distances, test["labels"], metric="precomputed") == run.metrics()["test"]


def test_a_step_of_ones_own_logs_to_the_curves(npz):
    class Decaying(metriclab.MetricModule):
        def training_step(self, batch, batch_idx):
            self.log("train/size", size := self.model.head.projection.weight.norm())
            return super().training_step(batch, batch_idx) + size

    rows = metriclab.train(
        npz, module=Decaying, overrides={"optimizer.lr": 0.02, "trainer.max_steps": 20}
    ).curves()
    assert rows[-1]["train/size"] < rows[1]["train/size"]


def test_a_failed_try_leaves_the_users_network_as_the_baseline_of_the_next(npz):
    class Fail(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 7:
                raise Crash

    def run(folder, network, *callbacks):
        return metriclab.train(
            npz,
            backbone=network,
            callbacks=list(callbacks),
            run_dir=folder,
            overrides={"trainer.max_steps": 12},
        )

    first, second = nn.Linear(24, 8), nn.Linear(24, 8)
    second.load_state_dict(first.state_dict())
    with pytest.raises(Crash):
        run("cut", first, Fail())
    assert run("cut", first).metrics() == run("whole", second).metrics()
    with pytest.raises(InputError, match="differs from this one in backbone"):
        run("cut", nn.Linear(24, 9))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "nowhere"}, "no data at nowhere"),
        ({"los": "arcface"}, "Did you mean 'loss'"),
        ({"loss": nn.MSELoss(), "overrides": {"loss.margin": 1}}, "gave as an object"),
        ({"overrides": {"trainer.max_epoch": 1}}, "Did you mean 'trainer.max_epochs'"),
        ({"overrides": {"trainer.max_time": "soon"}}, "refused the trainer settings"),
        ({"backbone": nn.Linear(3, 3)}, "cannot take 32 px"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "functools.partial"),
    ],
)
def test_mistakes_are_named_and_leave_no_folder(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        metriclab.train(**settings | {"overrides": GLYPHS | settings.get("overrides", {})})
    assert not list(tmp_path.glob("runs/*"))


def test_an_edit_to_the_users_code_is_a_difference(mine, vectors, tmp_path, capsys):
    mine("loss/mine.yaml", "_target_: edited_loss.Spread\n")
    mine("edited_loss.py", LOSS)
    mine("helper.py", "SCALE = 10\n")
    command = [
        "train",
        "-m",
        "--config-dir",
        "mine",
        "loss=mine",
        *vectors,
        "trainer.max_steps=5",
        "run_dir=sweep",
    ]
    assert main([*command, "seed=0,1"]) == 0
    mine("edited_loss.py", f"# A comment changes nothing.\n{LOSS}")
    assert main([*command, "seed=0,1"]) == 0
    mine("helper.py", "SCALE = 20\n")
    assert main([*command, "seed=0,1,2"]) == 2
    assert "differs from this job in the code of helper" in capsys.readouterr().err
    assert main([*command, "seed=2,3"]) == 0
    assert [len(row.runs) for row in compare([tmp_path / "sweep"]).tables[0].rows if not row.untrained] == [
        2,
        2,
    ]
    assert main([*command[:-1], "seed=0", "run_dir=edited"]) == 0
    old, new = (
        RunFolder(tmp_path / name / "seed=0").curves()[1]["train/loss"] for name in ("sweep", "edited")
    )
    assert old != new  # the code that runs is the code that is recorded


def test_hydras_usual_flags(mine, vectors, capsys, tmp_path):
    assert main(["train", "--cfg", "job", "--resolve", "-p", "loss", "loss.margin=0.3"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["margin"] == 0.3
    assert main(["train", "--cfg", "hydra"]) == 0
    assert "launcher" in yaml.safe_load(capsys.readouterr().out)["hydra"]

    mine("short.yaml", "defaults: [train, _self_]\ntrainer:\n  max_steps: 3\n")
    command = ["train", "--config-dir", "mine", "--config-name", "short", *vectors]
    assert main([*command, "+tag=x", "seed=4", "run_dir=s${seed}_${tag}"]) == 0
    first = RunFolder(tmp_path / "s4_x")
    assert (first.config()["tag"], first.curves()[-1]["step"]) == ("x", 3)
    assert main(["train", "--config-dir", "s4_x", "--config-name", "config", "run_dir=again"]) == 0
    assert RunFolder(tmp_path / "again").curves() == first.curves()
    assert main([*command, "-m", "seed=0,1", "run_dir=s${seed}"]) == 2


def test_no_auto_is_left_in_a_stored_config(train, few_glyphs):
    run = train(*few_glyphs, "loss=arcface", "scheduler=step", "trainer.precision=auto")
    left = [name for name, value in flatten(run.config()).items() if value == "auto"]
    assert sorted(left) == ["choices.evaluator", "evaluator.route"]


@pytest.mark.parametrize(
    "extra",
    ["trainer.accumulate_grad_batches=3", "callbacks=early_stopping callbacks.early_stopping.min_delta=1"],
)
def test_lightnings_settings_resume_bit_for_bit(extra, tmp_path):
    settings = [*STATEFUL, "trainer.val_every=2", *extra.split()]
    steps = jobs.train(tmp_path / "whole", *settings).curves()[-1]["step"]
    assert steps == (6 if "early" in extra else 12)
    for step in (3, 5):
        train_until(step, tmp_path / "cut", *settings)
    jobs.train(tmp_path / "cut", *settings)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_the_clock_ends_a_run_that_is_then_scored(train, vectors):
    run = train(
        *vectors, "trainer.max_steps=1000000", "trainer.max_time=00:00:00:01", "trainer.profiler=simple"
    )
    assert 0 < run.curves()[-1]["step"] < 1000000 and "val/map@r" in run.curves()[-1]
    assert run.metrics()["test"] and not run.checkpoint.exists()
    assert "training_step" in next(run.path.glob("*profil*")).read_text()


def test_zeroed_bytes_in_a_checkpoint_are_refused(tmp_path):
    train_until(5, tmp_path / "run")
    content = bytearray((path := tmp_path / "run" / "last.ckpt").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 512] = bytes(512)
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"last\.ckpt is damaged"):
        jobs.train(tmp_path / "run")
