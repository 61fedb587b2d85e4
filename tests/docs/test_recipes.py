"""Every shipped recipe needs only `data.root`, and trains."""

import pytest

from metriclab.choices import config_groups

ROOTS = {"cub": "CUB_200_2011", "cars": "cars196", "sop": "sop", "inshop": "inshop"}
RECIPES = [name for name in config_groups()["experiment"] if name.endswith(("_best", "_published"))]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains(name, workspace, train):
    data, _, kind = name.partition("_")
    small = "backbone.pretrained=false data.image_size=28 batch_size=8 trainer.max_steps=2"
    run = train(f"experiment={name}", f"data.root={ROOTS[data]}", *small.split())
    config = run.config()
    assert (config["choices"]["data"], run.metrics()["step"]) == (data, 2)
    assert config["head"]["dim"] == {"best": 384, "published": 512}[kind]
    assert run.metrics()["test"]["queries"] == (16 if data == "inshop" else 32)
