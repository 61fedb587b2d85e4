import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest

from metriclab.choices import config_groups
from metriclab.cli.main import main
from metriclab.errors import RunError
from metriclab.experiments.components import factory
from metriclab.experiments.config import compose_config, compose_draft
from metriclab.experiments.experiment import build_experiment
from metriclab.experiments.settings import Settings
from metriclab.experiments.tuning import trials
from metriclab.experiments.tuning.experiment_file import write_experiment
from metriclab.experiments.tuning.spaces import Choice, Range, space_of, split_ranges
from metriclab.runs.config import differences, flatten
from metriclab.runs.folder import RunFolder

METHOD = Path("out/loss=weighted_triplet")
WIDE_RATES = "optimizer.lr=tag(log,interval(1e-4,0.2))"


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Runs `metriclab tune` on vectors whose noise a linear head can learn to drop."""
    monkeypatch.chdir(tmp_path)
    random, labels = np.random.default_rng(0), np.repeat(np.arange(60), 6)
    noise = random.normal(size=(360, 16)) * np.repeat([0.4, 2], 8)
    np.savez("v.npz", embeddings=random.normal(size=(60, 16))[labels] + noise, labels=labels)
    small = ["data=vectors", "data.root=v.npz", "trainer.max_steps=6", "trainer.val_every=2", "batch_size=32"]
    return lambda *more: main(["tune", *small, "run_dir=out", "tune.trials=2", "tune.seeds=1", *more])


def table(method=METHOD):
    with (method / "trials.csv").open() as file:
        return list(csv.DictReader(file))


def space(*overrides):
    ordinary, ranges = split_ranges(overrides, multirun=False)
    return space_of(compose_config(ordinary, name="tune"), ordinary, ranges)


def test_the_search_sees_validation_only_and_the_best_is_retrained(tune, capsys):
    assert tune(WIDE_RATES, "tune.trials=12", "tune.seeds=2") == 0
    assert "experiment=tuned_weighted_triplet" in capsys.readouterr().out
    rows = table()
    assert len(rows) == 12
    assert {row["status"] for row in rows} == {"finished", "pruned"}
    for row in rows:
        run = RunFolder(METHOD / ".trials" / row["trial"] / "fold=0")
        assert not run.config()["score_test"]
        assert run.finished == (row["status"] == "finished")
        assert run.metrics()["test"] is None if run.finished else run.curves()[-1]["step"] < 6
    assert {path.suffix for path in METHOD.glob(".trials/*/*/[!.]*")} == {".json", ".yaml", ".csv"}

    best = max(rows, key=lambda row: float(row["val/map@r"] or 0))
    assert best["trial"] != "0"
    runs = [RunFolder(METHOD / f"seed={seed}") for seed in (0, 1)]
    assert runs[0].metrics()["val"]["map@r"] == float(best["val/map@r"])
    for seed, run in enumerate(runs):
        assert (run.config()["seed"], run.config()["optimizer"]["lr"]) == (seed, float(best["optimizer.lr"]))
        assert run.metrics()["test"]

    assert main(["train", "-cd", "out/configs", "experiment=tuned_weighted_triplet", "run_dir=again"]) == 0
    assert RunFolder(Path("again")).metrics()["test"] == runs[0].metrics()["test"]


def test_methods_get_one_budget_and_start_from_their_defaults(tune):
    assert tune("-m", "loss=contrastive,normalized_softmax", "miner=none,hard", "tune.folds=2") == 0
    jobs = json.loads(Path("out/sweep.json").read_text())["jobs"]
    assert [job["status"] for job in jobs] == ["finished"] * 3 + ["skipped"]
    tables = [table(Path("out", job["name"])) for job in jobs[:3]]
    assert len({tuple(row["optimizer.lr"] for row in rows) for rows in tables}) == 1
    assert [len(rows) for rows in tables] == [2, 2, 2]

    default, drawn = tables[0]
    rate = 5e-4  # for a head alone
    assert (float(default["optimizer.lr"]), float(default["loss.margin"])) == (
        rate,
        compose_config(["loss=contrastive"])["loss"]["margin"],
    )
    assert rate / 10 <= float(drawn["optimizer.lr"]) <= rate * 10

    folds = [RunFolder(Path("out", jobs[0]["name"], f".trials/0/fold={fold}")) for fold in (0, 1)]
    assert folds[0].record()["fingerprint"] != folds[1].record()["fingerprint"]
    assert float(default["val/map@r"]) == pytest.approx(
        np.mean([run.metrics()["val"]["map@r"] for run in folds])
    )


def test_an_interrupted_search_ends_as_an_unbroken_one(tune, monkeypatch):
    def run(config, listeners):
        def interrupt(row):
            if "/1/" in config["run_dir"] and row["step"] == 4:
                signal.raise_signal(signal.SIGINT)

        return original(config, [*listeners, interrupt])

    original = trials.run_experiment
    with monkeypatch.context() as patch:
        patch.setattr(trials, "run_experiment", run)
        with pytest.raises(SystemExit, match="130"):
            tune(WIDE_RATES, "tune.trials=3")
    assert tune(WIDE_RATES, "tune.trials=3") == 0
    assert "Resuming after step 4" in (METHOD / ".trials/1.log").read_text()
    assert tune(WIDE_RATES, "tune.trials=3", "run_dir=whole") == 0
    assert table() == table(Path("whole", METHOD.name))
    assert len({row["optimizer.lr"] for row in table()}) == 3


def test_more_trials_replace_the_best_and_another_search_is_refused(tune, capsys):
    assert tune(WIDE_RATES, "tune.trials=1") == 0
    assert tune(WIDE_RATES, "tune.trials=4") == 0
    best = max(table(), key=lambda row: float(row["val/map@r"] or 0))
    assert RunFolder(METHOD / "seed=0").config()["optimizer"]["lr"] == float(best["optimizer.lr"])
    assert len(list(METHOD.glob(".superseded/*/seed=0/metrics.json"))) == 1

    assert tune(WIDE_RATES, "tune.trials=5", "loss.margin=interval(0.3,0.4)") == 2
    assert "differs from this one in loss.margin" in capsys.readouterr().err
    with np.load("v.npz") as stored:
        np.savez("w.npz", embeddings=stored["embeddings"] + 1, labels=stored["labels"])
    assert tune(WIDE_RATES, "tune.trials=5", "data.root=w.npz") == 2
    assert "the data" in capsys.readouterr().err
    assert len(table()) == 4


def test_failed_trials_are_recorded_and_the_search_goes_on(tune, monkeypatch):
    def run(config, listeners):
        if "/0/" in config["run_dir"]:
            raise RunError("The loss is not finite.")
        return original(config, listeners)

    original = trials.run_experiment
    monkeypatch.setattr(trials, "run_experiment", run)
    assert tune() == 0
    assert [(row["status"], row["reason"]) for row in table()] == [
        ("failed", "The loss is not finite."),
        ("finished", ""),
    ]
    assert tune("tune.trials=1", "run_dir=none") == 1
    assert "No trial finished" in Path("none/sweep.json").read_text()


def test_workers_share_one_budget(tune, monkeypatch):
    assert tune("tune.workers=2", "tune.trials=4") == 0
    rows = table()
    assert [row["trial"] for row in rows] == ["0", "1", "2", "3"]
    assert {row["status"] for row in rows} <= {"finished", "pruned"}
    assert len({row["optimizer.lr"] for row in rows}) == 4
    assert RunFolder(METHOD / "seed=0").finished

    Path("elsewhere").mkdir()
    Path("v.npz").rename("elsewhere/v.npz")
    monkeypatch.chdir("elsewhere")  # the same workers must now write here
    assert tune("tune.workers=2", "tune.trials=2") == 0
    assert len(table()) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["loss.margn=interval(0,1)"], "Did you mean 'loss.margin'"),
        (["loss.margin=interval(1,0)"], "the lower first"),
        (["loss.margin=tag(log,interval(0,1))"], "above 0"),
        (["loss.margin=0.1,0.2"], "choice(...)"),
        (["miner=choice(hard,random)"], "-m miner=a,b"),
        (["data.split_seed=range(5)"], "cannot be searched"),
        (["-m", "tune.trials=1,2"], "the same budget"),
        (["tune.trials=0"], "tune.trials must be"),
        (["data.val_fraction=0"], "val_fraction must be above 0"),
        (["tune.folds=9"], "fold"),
        (["loss.margin=0.2", "optimizer.lr=0.01"], "nothing to search"),
    ],
)
def test_mistakes_cost_no_trial(tune, overrides, message, capsys):
    assert tune(*overrides) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(Path().rglob("run.json"))


def test_the_command_line_fixes_replaces_and_adds_to_the_space():
    typed = ["loss.mu=0.5", "loss.search.margin.low=0.25", "loss.search.margin.high=2", "~loss.search.k"]
    typed += [
        "per_class=choice(2,8)",
        "batch_size=interval(32,128)",
        "optimizer.schedule=choice(cosine,'constant')",
    ]
    found = space("loss=lmnn", *typed, "optimizer.lr=tag(log,interval(1e-5,1))")
    margin = found.pop("loss.margin")
    assert (margin.low, margin.high, margin.whole) == (0.25, 2, False)
    assert found == {
        "per_class": Choice((2, 8)),
        "batch_size": Range(32, 128, whole=True),
        "optimizer.schedule": Choice(("cosine", "constant")),
        "optimizer.lr": Range(1e-5, 1, log=True),
    }


@pytest.mark.parametrize(
    "choice", [f"{group}={name}" for group in ("loss", "miner") for name in config_groups()[group]]
)
def test_each_shipped_space_holds_its_default_and_only_valid_values(choice, vectors):
    draft = compose_draft([choice, *vectors])
    config = draft.resolve()
    for name, dimension in space_of(config, [], {}).items():
        assert flatten(config)[name] in dimension
        for value in dimension.values if isinstance(dimension, Choice) else (dimension.low, dimension.high):
            settings = Settings.of(draft.with_values({name: value}).resolve())
            factory(settings.config["sampler"], "sampler")(
                np.repeat(np.arange(40), 8), 64, seed=0, per_class=4
            )
            assert flatten(build_experiment(settings).resolved.config)[name] == value


@pytest.mark.parametrize(
    "overrides",
    [
        ["backbone=resnet18", "loss=sum", "loss@loss.terms.second=arcface", "loss.terms.second.scale=9"],
        ["data=folder", "data.root=a, ${b}", "miner=semi_hard", "miner.margin=${loss.margin}"],
        [
            "miner=stochastic_class_only",
            "miner.signature_weight=0.5",
            "scheduler=step",
            "callbacks=early_stopping",
        ],
    ],
)
def test_an_experiment_file_gives_its_config_back(overrides, tmp_path):
    draft = compose_draft(overrides)
    write_experiment(draft, tmp_path / "experiment" / "best.yaml", "A comment.")
    again = compose_config(["experiment=best"], tmp_path)
    assert differences(draft.resolve(), again) == []
    assert again["data"] == draft.resolve()["data"]
