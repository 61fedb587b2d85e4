"""`ckpt_path` continues a fit bit for bit, from any of `ModelCheckpoint`'s files."""

from functools import partial
from pathlib import Path

import pytest
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from metriclab.mining import RandomMiner
from metriclab.samplers import StochasticClassSampler
from tests.library.parts import Jittered, Record, assert_same, data_of, fitted, module_of, points

ONE_CYCLE = partial(OneCycleLR, max_lr=0.01, total_steps=15)
PLATEAU = partial(ReduceLROnPlateau, patience=0, threshold=0.5)


def run(*callbacks, workers=0, val=True, scheduler=ONE_CYCLE, max_steps=15, **options):
    """With every kind of state and of chance."""
    module = module_of(
        nn.Dropout(0.2), nn.BatchNorm1d(32), miner=RandomMiner(), memory=24, scheduler=scheduler
    )
    data = data_of(
        train=Jittered(points()),
        val=Jittered(points(6, seed=1)) if val else None,
        num_workers=workers,
        sampler=partial(StochasticClassSampler, refresh_every=2),
    )
    fitted(module, data, record := Record(), *callbacks, max_steps=max_steps, **options)
    return module, record.scores


@pytest.mark.parametrize(
    ("when", "options"),
    [
        ({"every_n_train_steps": 2}, {}),
        ({"every_n_train_steps": 3}, {"val": False}),
        ({"every_n_train_steps": 4}, {"accumulate_grad_batches": 2}),
        ({}, {"scheduler": PLATEAU}),
        ({}, {"val": False}),
        ({}, {"val_check_interval": 3}),
        ({}, {"val_check_interval": 4, "check_val_every_n_epoch": None, "scheduler": PLATEAU}),
    ],
    ids=["steps", "steps, no val", "accumulated", "epochs", "epochs, no val", "validations", "across epochs"],
)
def test_every_checkpoint_resumes_exactly(when, options):
    whole, scores = run(ModelCheckpoint("saved", save_top_k=-1, **when), **options)
    files = sorted(Path("saved").iterdir())
    assert len(files) > 1
    for file in files:
        resumed, later = run(ckpt_path=file, **options)
        assert_same(resumed, whole)
        assert later.items() <= scores.items(), file.name


def test_workers_change_nothing():
    whole, scores = run(ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=4), workers=2)
    for workers, start in (0, None), (0, "saved/step=4.ckpt"), (2, "saved/step=8.ckpt"):
        module, later = run(workers=workers, ckpt_path=start)
        assert_same(module, whole)
        assert later and later.items() <= scores.items()


@pytest.mark.parametrize("steps", [4, 6])
def test_a_finished_fit_can_go_on(steps):
    run(last := ModelCheckpoint("saved"), max_steps=steps)
    assert_same(run(ckpt_path=last.best_model_path)[0], run()[0])
