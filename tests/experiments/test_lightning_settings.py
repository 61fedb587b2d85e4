"""Lightning's arguments and callbacks in a run, and what tells one object from another."""

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, WeightAveraging
from pytorch_metric_learning import distances, losses
from torch import nn

import metriclab
from metriclab.errors import InputError
from metriclab.experiments.config import compose_config
from metriclab.losses import NormalizedSoftmaxLoss


@pytest.fixture
def run(vectors, tmp_path):
    """12 steps, in epochs of 8."""

    def call(overrides=None, folder="run", **parts):
        overrides = {"trainer.max_steps": 12, "optimizer.lr": 0.02} | (overrides or {})
        data = vectors[1].partition("=")[2]
        return metriclab.train(data, run_dir=tmp_path / folder, overrides=overrides, **parts)

    return call


@pytest.mark.parametrize(
    ("trainer", "steps"),
    [
        ({"check_val_every_n_epoch": 1}, [0, 8, 12]),
        ({"check_val_every_n_epoch": 5}, [0, 12]),
        ({"val_check_interval": 0.5}, [0, 4, 8, 12]),
        ({"val_check_interval": 10, "accumulate_grad_batches": 2}, [0, 5, 10, 12]),
        ({"limit_train_batches": 2, "max_epochs": 3, "check_val_every_n_epoch": 1}, [0, 2, 4, 6]),
    ],
)
def test_validation_follows_lightnings_arguments_to_the_last_step(trainer, steps, run):
    done = run(trainer=trainer)
    assert [row["step"] for row in done.curves() if "val/map@r" in row] == steps
    assert done.metrics()["step"] == steps[-1]


def test_scores_on_part_of_validation_are_not_held_against_the_start(run):
    assert run({"optimizer.lr": 0}, trainer={"limit_val_batches": 1}).metrics()["step"] > 0


def test_checkpoints_can_be_turned_off(run):
    assert not run(trainer={"enable_checkpointing": False, "keep_checkpoint": True}).checkpoint.exists()


def test_the_averaged_weights_that_were_scored_are_the_ones_kept(run):
    done = run(callbacks=[WeightAveraging()])
    with np.load(done.embeddings_file("val")) as val:
        scores = metriclab.evaluate(val["embeddings"], val["labels"])
    assert done.metrics()["step"] and scores["map@r"] == pytest.approx(done.metrics()["val"]["map@r"])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"callbacks": [LearningRateMonitor()]}, "has no logger"),
        ({"callbacks": [EarlyStopping("val/mapr")]}, "val/map@r"),
        ({"callbacks": [EarlyStopping]}, "Callback objects"),
        ({"scheduler": lambda optimizer: None, "overrides": {"optimizer.warmup": 0.5}}, "optimizer.warmup"),
        ({"loss": NormalizedSoftmaxLoss(5, 24)}, "52 classes"),
        ({"trainer": {"overfit_batches": 1}}, "data.train_images"),
        ({"trainer": {"max_time": 1}}, "refused the trainer settings"),
    ],
)
def test_a_mistake_is_named_and_the_folder_takes_the_corrected_call(parts, message, run):
    with pytest.raises(InputError, match=message):
        run(**parts)
    assert run({"trainer.max_steps": 0}, seed=np.int64(1)).finished


def scaled(scale):
    return lambda rows, labels: -(scale * rows @ rows.T).log_softmax(1)[labels[:, None] == labels].mean()


def pretrained(seed):
    network = nn.Sequential(nn.Linear(24, 8), nn.LayerNorm(8))
    nn.init.uniform_(network[1].weight, generator=torch.Generator().manual_seed(seed))
    return network


@pytest.mark.parametrize(
    ("part", "make"),
    [
        ("loss", scaled),
        ("loss", lambda number: losses.TripletMarginLoss(swap=number == 1)),
        ("loss", lambda number: losses.TripletMarginLoss(distance=distances.LpDistance(p=number))),
        ("backbone", pretrained),
    ],
)
def test_objects_that_differ_are_told_apart(part, make, run):
    short = {"trainer.max_steps": 2}
    assert run(short, **{part: make(1)}) == run(short, **{part: make(1)})
    with pytest.raises(InputError, match=f"differs from this one in {part}"):
        run(short, **{part: make(2)})


def test_a_network_ends_with_the_kept_weights_whoever_trained_it(run):
    first, second = nn.Linear(24, 8), nn.Linear(24, 8)
    assert run(backbone=first) == run(backbone=second)
    assert torch.equal(first.weight, second.weight)


def test_a_network_given_as_an_object_can_be_frozen(run):
    network = nn.Linear(24, 16)
    before = network.weight.clone()
    assert run({"backbone.frozen": True}, backbone=network).metrics()["step"]
    assert torch.equal(network.weight, before)


def test_auto_is_filled_in_inside_lists(run, tmp_path):
    (tmp_path / "mine" / "head").mkdir(parents=True)
    (tmp_path / "mine" / "head" / "layers.yaml").write_text(
        "_target_: torch.nn.Sequential\n"
        "_args_: [{_target_: torch.nn.Linear, in_features: auto, out_features: 5}]\n"
    )
    done = run(head="layers", config_dir=tmp_path / "mine")
    assert np.load(done.embeddings_file("test"))["embeddings"].shape[1] == 5


def test_a_run_dir_can_name_choices_but_not_a_misspelt_setting():
    config = compose_config(["loss=lmnn", "run_dir=${hydra:runtime.choices.loss}/${choices.data}"])
    assert config["run_dir"] == "lmnn/glyphs"
    with pytest.raises(InputError, match="Did you mean 'seed'"):
        compose_config(["run_dir=s${sed}"])
