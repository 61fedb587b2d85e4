"""`MetricModule` with Lightning's own Trainer, callbacks and loggers."""

import copy
import csv
from functools import partial
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

import metriclab
from metriclab import MetricDataModule, MetricModule
from metriclab.errors import InputError
from metriclab.losses import MultiSimilarityLoss
from metriclab.samplers import ClassBalancedSampler, StochasticClassSampler
from tests.library.parts import Record, assert_same, data_of, fitted, module_of, network, points, trainer_of

SGD = partial(torch.optim.SGD, lr=0.1)


def test_the_usual_script_learns_in_a_default_trainer():
    model, loss = network(), MultiSimilarityLoss()
    train, val, test = points(64), points(seed=1), points(seed=2)
    before = metriclab.evaluate(model(test.tensors[0]), test.tensors[1])

    module = MetricModule(
        model, loss, miner=None, optimizer=partial(torch.optim.AdamW, lr=1e-3), scheduler=None
    )
    data = MetricDataModule(train, val=val, test=test, batch_size=64, per_class=4, num_workers=0)
    trainer = Trainer(
        max_steps=300, callbacks=[EarlyStopping("val/map@r", mode="max")], gradient_clip_val=1.0
    )
    trainer.fit(module, data)
    assert {"train/loss", "val/recall@1", "val/map@r"} <= trainer.callback_metrics.keys()
    (scores,) = trainer.test(module, data)

    after = metriclab.evaluate(model(test.tensors[0]), test.tensors[1])
    assert scores["test/map@r"] == pytest.approx(after["map@r"]) and after["map@r"] > before["map@r"] + 0.3
    assert scores["test/recall@1"] == pytest.approx(after["recall@1"])
    assert_same(copy.deepcopy(module), module)


@pytest.mark.parametrize(("steps", "accumulated", "validated"), [(3, 1, [3]), (8, 1, [6, 8]), (4, 2, [3, 4])])
def test_the_last_step_is_validated_and_can_be_kept(steps, accumulated, validated):
    record, best = Record(), ModelCheckpoint(monitor="val/map@r", mode="max")
    callbacks = record, best, EarlyStopping("val/map@r", mode="max")
    fitted(module_of(), None, *callbacks, max_steps=steps, accumulate_grad_batches=accumulated)
    assert list(record.scores) == validated
    assert best.best_model_score == max(record.scores.values())


def test_early_stopping_stops():
    stop = EarlyStopping("val/map@r", mode="max", patience=2, min_delta=1)
    assert fitted(module_of(), None, stop, max_steps=100).global_step == 18


def test_a_callback_sees_a_new_loss_after_each_epoch():
    kept = ModelCheckpoint(
        monitor="train/loss", save_top_k=-1, filename="{train/loss}", auto_insert_metric_name=False
    )
    fitted(module_of(), data_of(val=None), kept, max_steps=18)
    assert len({float(value) for value in kept.best_k_models.values()}) == 3


def test_a_logger_gets_the_loss_the_learning_rate_and_the_scores():
    logger, module = CSVLogger("logs"), module_of(scheduler=partial(StepLR, step_size=4))
    fitted(module, None, LearningRateMonitor(), logger=logger, log_every_n_steps=2, max_steps=12)
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows if row["train/loss"]] == [1, 3, 5, 7, 9, 11]
    rates = [float(row["train/lr"]) for row in rows if row["train/lr"]]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4, 1e-5, 1e-5])
    assert [int(row["step"]) for row in rows if row["val/map@r"]] == [5, 11]


def test_clipping_bounds_the_step():
    module = fitted(module_of(optimizer=SGD), max_steps=1, gradient_clip_val=0.01)
    moved = [(a - b).flatten() for a, b in zip(module.parameters(), network().parameters(), strict=True)]
    assert torch.cat(moved).norm().item() == pytest.approx(0.001, rel=1e-2)


def test_accumulation_averages_the_batches_gradients():
    module = fitted(module_of(optimizer=SGD), max_steps=1, accumulate_grad_batches=3)
    model, (inputs, labels) = network(), points().tensors
    for rows in map(ClassBalancedSampler(labels.numpy(), 16, 4, 0), range(3)):
        (MultiSimilarityLoss()(model(inputs[rows]), labels[rows]) / 3).backward()
    SGD(model.parameters()).step()
    assert_same(module.model, model, 1e-6)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("sampler", [ClassBalancedSampler, StochasticClassSampler])
def test_other_precisions_learn(precision, sampler):
    module, record = module_of(optimizer=partial(torch.optim.AdamW, lr=1e-2), memory=32), Record()
    fitted(module, data_of(sampler=sampler), record, precision=precision, max_steps=36, gradient_clip_val=1.0)
    assert record.scores[36] > record.scores[6] + 0.1


def test_one_cycle_follows_the_optimizer_steps():
    module = module_of(scheduler=partial(OneCycleLR, max_lr=0.1, total_steps=10))
    fitted(module, max_steps=10, accumulate_grad_batches=2)
    assert module.lr_schedulers().last_epoch == 10


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_plateau_is_counted_in_the_validations_of_a_fit(mode):
    still = partial(torch.optim.SGD, lr=1e-12)
    module = module_of(optimizer=still, scheduler=partial(ReduceLROnPlateau, mode=mode, patience=0, eps=0))
    (trainer := trainer_of(max_steps=18)).fit(module, data_of())
    trainer.validate(module, data_of())
    assert trainer.optimizers[0].param_groups[0]["lr"] * 1e14 == pytest.approx(1)


def test_a_plateau_needs_validation():
    with pytest.raises(InputError, match="ReduceLROnPlateau follows val/map@r"):
        fitted(module_of(scheduler=ReduceLROnPlateau), data_of(val=None))


def test_a_plateau_that_a_subclass_configures_is_left_to_lightning():
    class Custom(MetricModule):
        def configure_optimizers(self):
            optimizer = SGD(self.parameters())
            schedule = {"scheduler": ReduceLROnPlateau(optimizer), "monitor": "val/queries"}
            return {"optimizer": optimizer, "lr_scheduler": schedule}

        def on_validation_epoch_end(self):
            self.log("val/queries", float(self.scores.get("queries", 0)))

    assert fitted(module_of(kind=Custom), max_steps=12).lr_schedulers().best == 96


def test_validate_test_and_predict_need_no_fit():
    module, data, trainer = module_of(), data_of(), trainer_of()
    inputs, labels = data.test.tensors
    expected = metriclab.evaluate(module(inputs), labels)["map@r"]
    assert trainer.test(module, data)[0]["test/map@r"] == pytest.approx(expected)
    assert trainer.validate(module, [DataLoader(data.test, 7)])[0]["val/map@r"] == pytest.approx(expected)
    for source in ({"datamodule": data}, {"dataloaders": DataLoader(inputs, 7)}):
        torch.testing.assert_close(torch.cat(trainer.predict(module, **source)), module(inputs))
    with pytest.raises(InputError, match="one loader at a time"):
        trainer.test(module, [DataLoader(data.test, 7)] * 2)


@pytest.mark.parametrize("loss", ["MarginLoss", "ProxyAnchorLoss"])
@pytest.mark.parametrize("sampler", [ClassBalancedSampler, StochasticClassSampler])
def test_the_best_checkpoint_scores_and_loads(sampler, loss):
    best, data = ModelCheckpoint(monitor="val/map@r", mode="min"), data_of(sampler=sampler)
    (trainer := trainer_of(best, max_steps=18)).fit(module_of(loss=loss), data)
    path, fresh = best.best_model_path, module_of(loss=loss)
    assert trainer.validate(datamodule=data, ckpt_path="best")[0]["val/map@r"] == best.best_model_score
    other = data_of(train=points(5), test=data.val)
    assert (
        trainer_of().test(module_of(loss=loss), other, ckpt_path=path)[0]["test/map@r"]
        == best.best_model_score
    )
    loaded = MetricModule.load_from_checkpoint(path, model=fresh.model, loss=fresh.loss)
    assert_same(loaded.model, trainer.lightning_module.model)


def test_a_data_module_gives_each_model_the_same_batches():
    data = data_of(sampler=StochasticClassSampler)
    next(iter(plain := data_of().train_dataloader()))
    assert plain.position == 1
    assert_same(fitted(module_of(), data), fitted(module_of(), data))


def test_the_data_modules_loaders_work_alone():
    data, module = data_of(), module_of(memory=32)
    trainer_of().fit(module, data.train_dataloader(), data.val_dataloader())
    assert_same(module, fitted(module_of(memory=32)))
    with pytest.raises(InputError, match="the data module, not its loader"):
        trainer_of().fit(module, data_of(sampler=StochasticClassSampler).train_dataloader())


def test_plain_loaders_learn():
    module, record = module_of(optimizer=partial(torch.optim.AdamW, lr=1e-2), memory=32), Record()
    loaders = DataLoader(points(), 20, shuffle=True), DataLoader(points(seed=1), 20, shuffle=True)
    trainer_of(record, max_steps=40).fit(module, *loaders)
    assert record.scores[40] > record.scores[5] + 0.1


@pytest.mark.parametrize(
    "options",
    [
        {"fast_dev_run": True},
        {"overfit_batches": 2},
        {"limit_train_batches": 2, "limit_val_batches": 2},
        {"val_check_interval": 0.5},
        {"reload_dataloaders_every_n_epochs": 1},
        {"barebones": True, "num_sanity_val_steps": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_trainers_switches_work(options):
    assert fitted(module_of(), **options).global_step == (1 if "fast_dev_run" in options else 8)


@pytest.mark.parametrize("sampler", [ClassBalancedSampler, StochasticClassSampler])
def test_each_batch_norm_keeps_its_mode(sampler):
    frozen, learning = nn.BatchNorm1d(32).eval(), nn.BatchNorm1d(32)
    fitted(module_of(frozen, learning), data_of(sampler=sampler), max_steps=14)
    assert (frozen.num_batches_tracked, learning.num_batches_tracked) == (0, 14)


def test_no_hook_needs_super():
    own = [name for name in dir(MetricModule) if name.startswith("on_") and "batch_transfer" not in name]
    hooks = {name: lambda *args, **kwargs: None for name in own if name != "on_gpu" and "_model_" not in name}
    kind = type("Custom", (MetricModule,), hooks | {"setup": hooks["on_fit_start"]})
    records = Record(), Record()
    data = partial(data_of, sampler=StochasticClassSampler)
    module, usual = fitted(module_of(kind=kind), data(), records[0]), fitted(module_of(), data(), records[1])
    assert_same(module, usual)
    assert records[0].scores == records[1].scores
    assert trainer_of().test(module, data()) == trainer_of().test(usual, data())


def test_a_subclass_may_have_callbacks_of_its_own():
    record = Record()

    class Custom(MetricModule):
        def configure_callbacks(self):
            return [record]

    fitted(module_of(kind=Custom), num_sanity_val_steps=0)
    assert list(record.scores) == [6, 8]


@pytest.mark.parametrize("logs", [False, True])
def test_the_logged_loss_is_what_a_custom_step_returns(logs):
    class Custom(MetricModule):
        def training_step(self, batch, batch_idx):
            self.total = super().training_step(batch, batch_idx) + 100
            if logs:
                self.log("train/loss", self.total)
            return self.total

    module = fitted(module_of(kind=Custom), accumulate_grad_batches=2)
    assert module.trainer.callback_metrics["train/loss"] == module.total


def test_a_step_need_not_call_metric_loss():
    class Custom(MetricModule):
        def training_step(self, batch, batch_idx):
            return self.loss(self(batch[0]), batch[1])

    assert_same(fitted(module_of(kind=Custom)), fitted(module_of()))


def test_a_validation_loss_leaks_nothing_into_training():
    class Custom(MetricModule):
        def validation_step(self, batch, batch_idx):
            self.log("val/loss", self.metric_loss(self(batch[0]), batch[1]))
            super().validation_step(batch, batch_idx)

    data = partial(data_of, sampler=partial(StochasticClassSampler, features="bank"), val=points(seed=1))
    module = fitted(module_of(kind=Custom, memory=32), data())
    assert_same(module, fitted(module_of(memory=32), data()))
    assert module.trainer.callback_metrics["val/loss"] > 0
