"""Every shipped recipe needs only `data.root`, trains, and has the settings that the manual gives."""

import pytest

from metriclab.choices import config_groups
from metriclab.experiments.config import compose_config
from metriclab.runs.config import flatten

ROOTS = {"cub": "CUB_200_2011", "cars": "cars196", "sop": "sop", "inshop": "inshop"}
RECIPES = [name for name in config_groups()["experiment"] if name.endswith(("_best", "_published"))]
SMALL = ["backbone.pretrained=false", "data.image_size=28", "batch_size=8", "trainer.max_steps=2"]
STAND_INS = {
    "best": ["backbone=timm", "backbone.name=test_vit", "data.image_size=64", "data.train_size=32"],
    "published": ["backbone=tiny"],
}


def settings(name):
    return f"experiment={name}", f"data.root={ROOTS[name.partition('_')[0]]}"


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains(name, workspace, train):
    data = name.partition("_")[0]
    run = train(*settings(name), *SMALL)
    config = run.config()
    assert (config["choices"]["data"], run.curves()[-1]["step"]) == (data, 2)
    assert config["head"]["dim"] == 512
    assert run.metrics()["test"]["queries"] == (16 if data == "inshop" else 32)
    assert ("recall@40" in run.metrics()["test"]) == (data == "inshop")


@pytest.mark.parametrize("mining", ["sampler=stochastic_class", "miner=stochastic_class_fresh"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_with_class_based_mining(name, mining, workspace, train):
    kind = name.partition("_")[2]
    run = train(
        *settings(name), *SMALL, *STAND_INS[kind], *["backbone.train_blocks=2"] * (kind == "best"), mining
    )
    assert (run.config()["choices"]["sampler"], run.curves()[-1]["step"]) == ("stochastic_class", 2)
    assert run.config()["sampler"]["_target_"].endswith("StochasticClassSampler")


@pytest.mark.parametrize(
    ("data", "batch", "rate", "frozen", "decay", "gamma", "fixed_norm"),
    [
        ("cub", 120, 1e-4, 5, 5, 0.5, "auto"),
        ("cars", 120, 1e-4, 5, 10, 0.5, "auto"),
        ("sop", 180, 6e-4, 1, 20, 0.25, False),
        ("inshop", 180, 6e-4, 1, 20, 0.25, False),
    ],
)
def test_the_published_recipes_have_the_authors_settings(data, batch, rate, frozen, decay, gamma, fixed_norm):
    expected = {
        **{
            "backbone.name": "resnet50.tv_in1k",
            "backbone.freeze_batch_norm": fixed_norm,
            "head.pooling": "avg_max",
        },
        **{"batch_size": batch, "choices.sampler": "shuffled", "data.augmentation.min_area": 0.08},
        **{"optimizer.lr": rate, "optimizer.loss_lr": 100 * rate, "optimizer.weight_decay": 1e-4},
        **{"scheduler.epochs": decay, "scheduler.gamma": gamma, "scheduler.warmup": 0},
        **{"callbacks.freeze_backbone.epochs": frozen, "trainer.max_epochs": 60, "trainer.max_steps": "auto"},
        **{"trainer.gradient_clip_val": 10, "trainer.gradient_clip_algorithm": "value"},
        **{"loss.scale": 32, "loss.margin": 0.1, "data.val_fraction": 0},
    }
    found = flatten(compose_config(settings(f"{data}_published")))
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_the_papers_mining_adds_a_plain_signature_loss(train, few_glyphs):
    small = *SMALL, "batch_size=20", "trainer.log_every=1"
    run = train("experiment=stochastic_class_paper", *few_glyphs, *small)
    sampler, row = run.config()["sampler"], run.curves()[-1]
    assert (sampler["features"], sampler["lag"], sampler["signature_loss"]["scale"]) == ("fresh", 1, 1)
    assert row["train/loss"] == pytest.approx(row["train/main"] + row["train/signature"], rel=1e-4)
