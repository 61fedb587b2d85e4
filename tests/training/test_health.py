import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from metriclab.cli.main import main
from metriclab.errors import InputError, RunError
from metriclab.models.batches import Images
from metriclab.models.networks import TinyNetwork
from metriclab.training.checkpoint import load_checkpoint
from metriclab.training.module import MetricModule
from tests.training.jobs import STATEFUL, arguments, train


def spoil(monkeypatch, step, action):
    """Call `action(module)` just before the forward pass of `step`."""
    original = MetricModule.training_step

    def spoiled(module, batch, batch_idx):
        if module.global_step + 1 == step:
            with torch.no_grad():
                action(module)
        return original(module, batch, batch_idx)

    monkeypatch.setattr(MetricModule, "training_step", spoiled)


def test_the_curves_show_what_a_batch_can_teach(tmp_path):
    row = train(tmp_path).curves()[1]
    assert row["train/usable_anchors"] == 1
    assert 0 < row["train/active_triplets"] <= 16 * 3 * 12
    assert 0 < row["train/positive_distance"] < 2 and 0 < row["train/negative_distance"] < 2
    assert 1 < row["train/effective_rank"] <= 16


@pytest.mark.parametrize(
    "method", [[], ["miner=distance_weighted"], ["loss=arcface", "trainer.checkpoint_minutes=0"], STATEFUL]
)
def test_a_nan_is_named_by_its_step_and_the_last_good_checkpoint_stays(tmp_path, monkeypatch, capsys, method):
    spoil(monkeypatch, 6, lambda module: module.model.head.projection.bias.fill_(torch.nan))
    assert main(["train", *arguments(tmp_path, "trainer.log_every=100", *method)]) == 1
    assert "NaN or infinite at step 6. The likely cause" in capsys.readouterr().err
    state = load_checkpoint(tmp_path / "last.ckpt")
    assert state["global_step"] == (5 if "loss=arcface" in method else 4)
    assert all(value.isfinite().all() for value in state["state_dict"].values())


def test_weights_that_the_last_update_broke_are_never_saved(tmp_path, monkeypatch):
    def poison(module, optimizer):
        if module.global_step == 7:
            module.model.head.projection.bias.grad.fill_(torch.nan)

    monkeypatch.setattr(MetricModule, "on_before_optimizer_step", poison)
    with pytest.raises(RunError, match="weights became NaN or infinite at step 8"):
        train(tmp_path)
    assert load_checkpoint(tmp_path / "last.ckpt")["global_step"] == 4


@pytest.mark.parametrize(("more", "seen"), [([], 8), (["data.val_fraction=0", "trainer.log_every=100"], 7)])
def test_a_collapse_is_named_by_its_step_and_the_good_checkpoint_stays(tmp_path, monkeypatch, more, seen):
    def flatten(module):
        module.model.head.projection.weight.zero_()
        module.model.head.projection.bias.fill_(1)

    spoil(monkeypatch, 7, flatten)
    with pytest.raises(RunError, match=f"collapsed at step {seen}"):
        train(tmp_path, "optimizer.lr=0", *more)
    assert load_checkpoint(tmp_path / "last.ckpt")["global_step"] == 4


def test_one_batch_of_equal_images_stops_nothing(tmp_path, monkeypatch):
    step = MetricModule.training_step

    def every_other(module, batch, batch_idx):
        inputs, labels = batch
        return step(module, (inputs[[0] * 16] if module.global_step % 2 == 0 else inputs, labels), batch_idx)

    monkeypatch.setattr(MetricModule, "training_step", every_other)
    assert train(tmp_path, "backbone.freeze_batch_norm=true").finished


@pytest.mark.parametrize(
    ("value", "more", "says"),
    [
        (0.0, [], "At step 0, before any training, the embeddings are collapsed"),
        (torch.nan, ["backbone.frozen=true"], "At step 0, before any training, the backbone gives NaN"),
        (
            0.0,
            ["data.val_fraction=0", "score_test=false", "head.fit_images=0", "trainer.max_steps=2"],
            "step 1",
        ),
    ],
)
def test_a_broken_backbone_fails_the_run_from_the_start(tmp_path, capsys, value, more, says):
    weights = TinyNetwork("tiny", 16, False, False).body.state_dict()
    weights["3.0.weight"].fill_(value)
    weights["3.1.bias"].fill_(1)
    save_file(weights, tmp_path / "broken.safetensors")
    broken = f"backbone.weights={tmp_path / 'broken.safetensors'}"
    assert main(["train", *arguments(tmp_path / "run", broken, "optimizer.lr=0", *more)]) == 1
    assert says in capsys.readouterr().err


def test_a_deep_network_from_scratch_is_not_taken_for_collapsed(tmp_path):
    """Until BatchNorm's running statistics have caught up, it is nearly constant in evaluation mode."""
    deep = ["backbone=mobilenetv3", "backbone.pretrained=false", "data.image_size=32", "trainer.max_steps=2"]
    assert train(tmp_path, *deep).finished


def test_batches_without_pairs_stop_the_run(tmp_path, monkeypatch):
    spoil(monkeypatch, 1, lambda module: setattr(module.trainer.datamodule.stream, "labels", np.arange(180)))
    with pytest.raises(RunError, match="Up to step 6, no image in a batch has had both a positive and"):
        train(tmp_path)


def test_running_out_of_memory_names_the_settings_to_lower(tmp_path, monkeypatch):
    spoil(monkeypatch, 2, lambda module: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match=r"Out of memory\. Lower batch_size, data\.image_size or memory"):
        train(tmp_path)


def test_an_image_that_a_worker_cannot_read_is_named_in_a_line(tmp_path, monkeypatch):
    load = Images.load

    def failing(self, rows, seeds=None):
        if seeds:
            raise InputError("a.jpg is gone.")
        return load(self, rows)

    monkeypatch.setattr(Images, "load", failing)
    with pytest.raises(InputError, match=r"^a\.jpg is gone\.$"):
        train(tmp_path, "trainer.workers=1")
