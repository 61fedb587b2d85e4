"""The first epochs with a frozen backbone. An epoch is 3 steps here."""

import pytest
import torch
from pytorch_lightning import Callback

from metriclab.errors import InputError
from metriclab.experiments.config import compose_config
from metriclab.experiments.run import run_experiment
from metriclab.runs.folder import RunFolder
from tests.training.jobs import arguments, assert_same_run, train, train_until, training_state

FROZEN = [
    *(
        "callbacks=freeze_backbone",
        "callbacks.freeze_backbone.epochs=2",
        "loss=proxy_anchor",
        "batch_size=32",
    ),
    *("sampler=shuffled", "scheduler=step_epochs", "scheduler.epochs=1", "optimizer.warmup=0"),
]


@pytest.mark.parametrize("more", ["seed=0", "trainer.gradient_clip_val=1", "optimizer=sgd"])
def test_the_backbone_first_moves_after_the_frozen_epochs(more, tmp_path):
    seen = []

    class Look(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            parts = module.model.encoder, module.model.head, module.loss
            seen.append(
                [torch.nn.utils.parameters_to_vector(w.flatten() for w in p.parameters()) for p in parts]
            )

    run = run_experiment(compose_config(arguments(tmp_path, *FROZEN, more)), callbacks=[Look()])
    moved = [[not now.equal(start) for now, start in zip(step, seen[0], strict=True)] for step in seen[1:]]
    assert moved == [[False, True, True]] * 6 + [[True, True, True]] * 5
    rates = [row["train/lr"] for row in run.curves()[1:]]
    assert rates == pytest.approx([rates[0] / 2 ** (step // 3) for step in range(12)], rel=1e-4)


def test_resuming_is_exact_before_at_and_after_the_thaw(tmp_path):
    settings = [*FROZEN, "trainer.val_every=2"]
    train(tmp_path / "whole", *settings)
    for step in (5, 7, 9):
        train_until(step, tmp_path / "cut", *settings)
        assert training_state(tmp_path / "cut")["step"] == step - 1
    train(tmp_path / "cut", *settings)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_it_is_refused_if_nothing_else_learns(tmp_path):
    with pytest.raises(InputError, match="Nothing learns while the backbone is frozen"):
        train(tmp_path, "callbacks=freeze_backbone", "head.frozen=true")
    assert (
        train(tmp_path, "callbacks=freeze_backbone", "backbone.frozen=true") and RunFolder(tmp_path).finished
    )
