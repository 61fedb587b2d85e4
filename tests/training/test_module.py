import gc
import multiprocessing
import os

import pytest
import torch
from torch import nn

from metriclab.models.batches import Images
from metriclab.training.checkpoint import load_checkpoint
from metriclab.training.module import MetricModule
from tests.training.jobs import STATEFUL, TOKENS, assert_same_run, train, train_until


@pytest.mark.parametrize("lag", [1, 3])
def test_workers_do_the_loading_and_change_nothing(tmp_path, monkeypatch, lag):
    train(tmp_path / "without", *STATEFUL, f"miner.lag={lag}")
    load, parent, children = Images.load, os.getpid(), multiprocessing.active_children()

    def only_in_workers(self, rows, seeds=None):
        assert seeds is None or os.getpid() != parent
        return load(self, rows, seeds)

    monkeypatch.setattr(Images, "load", only_in_workers)
    train(tmp_path / "with", *STATEFUL, f"miner.lag={lag}", "trainer.workers=3")
    assert_same_run(tmp_path / "without", tmp_path / "with")
    assert set(multiprocessing.active_children()) <= set(children)


@pytest.mark.parametrize(
    "method",
    [
        ["miner=stochastic_class", "miner.features=fresh", "loss=normalized_softmax"],
        ["miner=random", "data.val_fraction=0", "trainer.precision=16"],
        ["backbone.frozen=true", "head=whitening", "loss=margin"],
        [*TOKENS, "backbone.drop_tokens=0.5", "miner=stochastic_class"],
    ],
    ids=["fresh features", "random miner in 16 bits", "fitted head on features", "thinned tokens"],
)
def test_a_crashed_run_resumes_bit_for_bit(tmp_path, capsys, method):
    train(tmp_path / "whole", *method)
    train_until(7, tmp_path / "crashed", *method)
    train(tmp_path / "crashed", *method)
    assert "Resuming after step 4." in capsys.readouterr().err
    assert_same_run(tmp_path / "whole", tmp_path / "crashed")


@pytest.mark.parametrize("frozen", [True, False])
def test_batch_norm_keeps_its_mode_across_validation_and_mining(tmp_path, monkeypatch, frozen):
    modes, step = set(), MetricModule.training_step

    def watched(module, batch, batch_idx):
        modes.update(part.training for part in module.modules() if isinstance(part, nn.BatchNorm2d))
        return step(module, batch, batch_idx)

    monkeypatch.setattr(MetricModule, "training_step", watched)
    folder = train(tmp_path, *STATEFUL, f"backbone.freeze_batch_norm={frozen}")
    assert modes == {not frozen}
    state = load_checkpoint(folder.checkpoint)["state_dict"]
    assert {int(value) for name, value in state.items() if "num_batches" in name} == {0 if frozen else 12}


def test_no_tensor_outlives_its_step(tmp_path):
    alive = {}

    def count(row):
        if row["step"] in (30, 90):
            gc.collect()
            alive[row["step"]] = sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())

    long = ["backbone.frozen=true", "trainer.max_steps=100", "trainer.val_every=1000", "trainer.log_every=10"]
    train(tmp_path, *STATEFUL, *long, listeners=[count])
    assert alive[90] <= alive[30]
