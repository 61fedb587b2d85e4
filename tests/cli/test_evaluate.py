import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from metriclab import evaluate
from metriclab.cli.main import main

LABELS = np.array(["=1+1", "007", "7", "NA"] * 10 + ["alone"])
VECTORS = np.random.default_rng(0).normal(size=(41, 5))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("all.npz", embeddings=VECTORS, labels=LABELS, paths=[f"{row}.jpg" for row in range(41)])


@pytest.fixture
def scores_of(capsys):
    def run(line):
        assert main(["evaluate", *line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def read(name):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_json_is_what_the_function_returns(scores_of):
    assert scores_of("all.npz") == evaluate(VECTORS, LABELS)
    line = (
        "all.npz -k 1 5 --metric euclidean --extras map mrr --fars 0.1 --bootstrap 20 --seed 3 --route tiled"
    )
    settings = {"extras": ["map", "mrr"], "fars": [0.1], "bootstrap": 20, "seed": 3}
    assert scores_of(line) == evaluate(VECTORS, LABELS, ks=[1, 5], metric="euclidean", **settings)


def test_float64_keeps_its_precision(scores_of):
    np.savez("far.npz", embeddings=VECTORS + 1e8, labels=LABELS)
    assert scores_of("far.npz --metric euclidean") == scores_of("all.npz --metric euclidean")


def test_groups_apply_across_files_and_blank_ones_match_nothing(scores_of):
    np.savez("a.npz", embeddings=VECTORS, labels=LABELS, groups=[f"item {row}" for row in range(41)])
    np.savez("blank.npz", embeddings=VECTORS, labels=LABELS, groups=[""] * 41)
    assert scores_of("a.npz --gallery a.npz") == scores_of("all.npz")
    assert scores_of("a.npz --gallery a.npz --ignore-groups")["recall@1"] == 1
    assert scores_of("blank.npz --gallery blank.npz")["recall@1"] == 1


def test_the_table_has_scores_intervals_and_counts(capsys):
    assert main(["evaluate", "all.npz", "--bootstrap"]) == 0
    lines, scores = capsys.readouterr().out.splitlines(), evaluate(VECTORS, LABELS, bootstrap=1000)
    low, high = scores["intervals"]["map@r"]
    assert lines[-2].split() == ["map@r", f"{scores['map@r']:.2%}", f"{low:.2%}", "to", f"{high:.2%}"]
    assert lines[-1] == "Queries scored: 40; skipped, with no right answer to find: 1"


def test_per_class_and_per_query_files(scores_of):
    scores = scores_of("all.npz --per-class out/classes.csv --per-query queries.csv")
    classes, queries = read("out/classes.csv"), read("queries.csv")
    assert [row["label"] for row in classes] == ["'=1+1", "007", "7", "NA", "alone"]
    assert np.mean([float(row["map@r"]) for row in queries[:40]]) == pytest.approx(scores["map@r"])
    assert (queries[40]["path"], queries[40]["relevant"], queries[40]["map@r"]) == ("40.jpg", "0", "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.npz", "missing.npz"),
        ("nan.npz", "row 0"),
        ("all.npz --metric cos", "cosine"),
        ("all.npz -k 0", "at least 1"),
        ("all.npz --per-query all.npz", "an input"),
        ("all.npz --per-query a.csv --per-class a.csv", "the other output"),
        ("all.npz --per-class .", "a folder"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(capsys, line, message):
    np.savez("nan.npz", embeddings=VECTORS * np.nan, labels=LABELS)
    assert main(["evaluate", *line.split(), "--json"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_the_command_loads_no_torch():
    code = (
        "import sys; from metriclab.cli.main import main;"
        "main(['evaluate', 'all.npz']); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "False"
