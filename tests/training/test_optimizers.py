import pytest
import torch
from pytorch_lightning import Callback

import metriclab
from metriclab.training import schedules


def learning_rates_of(make, steps=10):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_backbone_head_and_loss_have_their_own_learning_rates(kind, tmp_path):
    found = {}

    class Look(Callback):
        def on_train_start(self, trainer, module):
            groups = {
                w: (g["lr"], g["weight_decay"])
                for g in trainer.optimizers[0].param_groups
                for w in g["params"]
            }
            found.update({name: groups.get(weight) for name, weight in module.named_parameters()})

    settings = {"lr": 0.01, "head_lr": 0.02, "loss_lr": 0.03, "weight_decay": 0.5}
    overrides = {f"optimizer.{name}": value for name, value in settings.items()}
    overrides |= {"data.classes": 30, "data.per_class": 6, "trainer.max_steps": 1, "backbone.train_blocks": 1}
    metriclab.train(
        run_dir=tmp_path,
        loss="cosface",
        optimizer=kind,
        scheduler="none",
        callbacks=[Look()],
        overrides=overrides,
    )
    assert found["model.encoder.network.body.2.0.weight"] is None
    assert found["model.encoder.network.body.3.0.weight"] == (0.01, 0.5)
    assert found["model.encoder.network.body.3.1.bias"] == (0.01, 0)
    assert found["model.head.projection.weight"] == (0.02, 0.5)
    assert found["model.head.projection.bias"] == (0.02, 0)
    assert found["loss.weight"] == (0.03, 0)


def test_warm_up_then_cosine():
    rates = learning_rates_of(lambda optimizer: schedules.cosine(optimizer, 10, warmup=0.2))
    assert rates[:3] == pytest.approx([1 / 3, 2 / 3, 1])
    assert rates[6] == pytest.approx(0.5)
    assert 0 < rates[-1] < 0.05
    assert learning_rates_of(lambda optimizer: schedules.constant(optimizer, 10, warmup=0)) == [1] * 10


def test_step_decay_counts_from_the_first_step():
    rates = learning_rates_of(
        lambda optimizer: schedules.step_decay(optimizer, 10, step_size=4, gamma=0.5, warmup=0.1)
    )
    assert rates == [0.5, 1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25]


def test_the_given_learning_rate_reaches_the_head_when_it_alone_trains(train, vectors):
    run = train(*vectors, "optimizer.lr=0.3", "scheduler=none", "trainer.max_steps=1")
    assert run.config()["optimizer"]["head_lr"] == 0.3
    assert run.curves()[-1]["train/lr"] == pytest.approx(0.3)
