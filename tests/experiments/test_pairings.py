"""Every loss with every miner either learns or is refused with a reason, as the manual's table says."""

import re
from pathlib import Path

import pytest

from metriclab.choices import config_groups
from metriclab.experiments.config import PairingError, compose_config

GROUPS = config_groups()
MINERS = [miner for miner in GROUPS["miner"] if miner not in ("auto", "none")]


def steps(loss):
    return 300 if loss == "proxy_anchor" else 50  # it first turns all embeddings away from the proxies


def documented(loss):
    """The loss's row of the table: its default miner, and if it takes in-batch and class-based mining."""
    manual = (Path(__file__).parents[2] / "docs" / "mining.md").read_text(encoding="utf-8")
    row = re.search(
        rf"^\|[^|]*`{loss}`[^|]*\| `?(\w+)`? \| (learns|refused) \| (learns|refused) \|$",
        manual,
        re.MULTILINE,
    )
    return row[1], row[2] == "learns", row[3] == "learns"


@pytest.mark.parametrize("miner", MINERS)
@pytest.mark.parametrize("loss", GROUPS["loss"])
def test_learns_or_is_refused(loss, miner, train, vectors):
    overrides = [
        *vectors,
        f"loss={loss}",
        f"miner={miner}",
        "optimizer.lr=0.02",
        f"trainer.max_steps={steps(loss)}",
    ]
    if not documented(loss)[2 if miner.startswith("stochastic_class") else 1]:
        with pytest.raises(PairingError, match=r"scores classes|only pulls"):
            train(*overrides)
        return
    metrics = train(*overrides).metrics()
    assert metrics["step"] > 0
    assert metrics["test"]["map@r"] > metrics["baseline"]["map@r"] + 0.15


@pytest.mark.parametrize("loss", GROUPS["loss"])
def test_auto_is_the_documented_miner_and_learns(loss, train, vectors):
    assert compose_config([f"loss={loss}"])["choices"]["miner"] == documented(loss)[0]
    if not documented(loss)[2]:
        return
    metrics = train(
        *vectors, f"loss={loss}", "optimizer.lr=0.02", f"trainer.max_steps={steps(loss)}"
    ).metrics()
    assert metrics["test"]["map@r"] > metrics["baseline"]["map@r"] + 0.15


@pytest.mark.parametrize("loss", [loss for loss in GROUPS["loss"] if documented(loss)[2]])
def test_the_class_based_sampler_goes_with_each_losss_own_miner(loss, train, vectors):
    run = train(
        *vectors, f"loss={loss}", "sampler=stochastic_class", "trainer.max_steps=6", "keep_start=false"
    )
    assert run.config()["choices"]["miner"] == documented(loss)[0]
    assert run.metrics()["step"] > 0
