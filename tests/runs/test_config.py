"""A later release has other defaults and more settings, and must still know today's runs."""

import shutil

import pytest
import yaml

from metriclab import __version__
from metriclab.choices import BUILT_IN
from metriclab.errors import InputError
from metriclab.experiments import config as composing
from metriclab.runs.config import differences, with_stored_defaults
from tests.training.jobs import assert_same_run, train, train_until


def config(*overrides, **settings):
    return {"overrides": list(overrides)} | settings


def test_within_a_release_every_difference_counts():
    stored = config(release=__version__, seed=0, loss={"margin": 0.1}, trainer={"workers": 0})
    now = config(seed=0, loss={"margin": 0.2, "power": 2}, trainer={"workers": 8})
    assert differences(stored, now) == ["loss.margin: 0.1 → 0.2", "loss.power: None → 2"]
    assert with_stored_defaults(stored, now) == now


@pytest.mark.parametrize(
    ("typed", "counted"),
    [
        (["seed=1"], []),
        (["seed=1", "loss.power=2"], ["loss.power: None → 2"]),
        (["seed=1", "loss=other"], ["loss.margin: 0.1 → 0.2", "loss.power: None → 2"]),
        (["seed=1", "experiment=other"], ["loss.margin: 0.1 → 0.2", "loss.power: None → 2"]),
    ],
)
def test_across_releases_only_what_was_typed_otherwise_counts(typed, counted):
    stored = config("seed=1", release="earlier", seed=1, loss={"margin": 0.1})
    assert differences(stored, config(*typed, seed=1, loss={"margin": 0.2, "power": 2})) == counted


def test_leaving_out_what_was_typed_is_a_difference():
    assert differences(config("seed=1", release="earlier", seed=1), config(seed=0)) == ["seed: 1 → 0"]


def test_a_stored_config_never_names_the_classes():
    stored = config(release="earlier", loss={"_target_": "a.b", "margin": {"_target_": "c.d"}, "power": 1})
    now = config(loss={"_target_": "ours", "margin": 0.2, "power": 2})
    assert with_stored_defaults(stored, now)["loss"] == {"_target_": "ours", "margin": 0.2, "power": 1}


def test_a_stored_list_never_names_a_class_either():
    stored, now = config(release="earlier", ks=[{"_target_": "a.b"}]), config(ks=[1])
    assert with_stored_defaults(stored, now) == now


def edit(path, change):
    content = yaml.safe_load(path.read_text())
    change(content)
    path.write_text(yaml.safe_dump(content, sort_keys=False))


def test_runs_go_on_with_their_own_settings_under_a_release_with_other_defaults(
    tmp_path, monkeypatch, capsys
):
    whole, half = tmp_path / "whole", tmp_path / "half"
    train(whole)
    train_until(7, half)
    for run in (whole, half):
        edit(run / "config.yaml", lambda stored: stored.update(release="earlier"))

    def change_defaults(settings):
        settings["per_class"] = 2
        settings["defaults"] = [
            {"loss": "proxy_anchor"} if "loss" in entry else entry for entry in settings["defaults"]
        ]

    later = shutil.copytree(BUILT_IN, tmp_path / "configs")
    edit(later / "train.yaml", change_defaults)
    edit(later / "train.yaml", lambda settings: settings["optimizer"].update(lr=0.5, warmup=0.3))
    for run in (whole, half):
        edit(
            run / "config.yaml", lambda stored: stored["evaluator"].pop("bootstrap")
        )  # a setting added since
    monkeypatch.setattr(composing, "BUILT_IN", later)

    with pytest.raises(InputError, match=r"differs from this one in seed: 0 → 1\. "):
        train(half, "seed=1")
    capsys.readouterr()
    train(whole)
    assert "finished already" in capsys.readouterr().err
    train(half)
    printed = capsys.readouterr().err
    assert "keeps its settings: per_class=4," in printed and "Resuming after step 4." in printed
    assert_same_run(whole, half)
