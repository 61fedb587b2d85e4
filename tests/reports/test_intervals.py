"""A run's intervals over its test classes."""

import numpy as np
import pytest
from scipy import stats

from metriclab.cli.main import main
from metriclab.evaluation import QueryScores, evaluate
from metriclab.reports.intervals import over_classes
from metriclab.runs.folder import RunFolder


def queries(labels, values):
    return QueryScores([], labels, (~np.isnan(values)).astype(int), {"map@r": values})


def half_width(values):
    return np.ptp(stats.ttest_1samp(values, 0).confidence_interval()) / 2


def test_equal_classes_give_students_interval_of_their_means_and_a_paired_gain():
    random, labels = np.random.default_rng(0), np.append(np.arange(80) // 5, 16)
    before = np.append(random.random(80), np.nan)  # the last query is skipped
    after = before + 0.01 * random.normal(size=81)
    found = over_classes(queries(labels, after), queries(labels, before))
    assert found["classes"] == 16
    assert found["test"]["map@r"] == pytest.approx(half_width(after[:80].reshape(16, 5).mean(1)))
    assert found["gain"]["map@r"] == pytest.approx(half_width((after - before)[:80].reshape(16, 5).mean(1)))


def test_with_16_unequal_classes_about_95_in_100_intervals_hold_the_truth():
    random, held = np.random.default_rng(0), []
    for _ in range(1000):
        labels = np.repeat(np.arange(16), random.integers(5, 30, 16))
        found = queries(labels, (random.random(len(labels)) < random.random(16)[labels]).astype(float))
        held.append(abs(found.means()["map@r"] - 0.5) < over_classes(found, found)["test"]["map@r"])
    assert 0.925 < np.mean(held) < 0.97


def test_one_class_gives_no_interval():
    alone = queries(np.zeros(4, int), np.arange(4.0))
    assert over_classes(alone, alone) is None


def test_train_prints_them_and_the_page_shows_them(vectors, tmp_path, capsys):
    command = ["train", *vectors, "trainer.max_steps=30", "optimizer.lr=0.02", f"run_dir={tmp_path}"]
    assert main(command) == 0
    run, printed = RunFolder(tmp_path), capsys.readouterr().out
    with np.load(run.embeddings_file("test")) as test:
        classes = evaluate(test["embeddings"], test["labels"], per_class=True)["per_class"]
    means = [100 * record["map@r"] for record in classes]
    (line,) = (line for line in printed.splitlines() if line.startswith("MAP@R"))
    assert f"95% intervals over the {len(classes)} test classes" in printed
    assert f"{np.mean(means):.1f} ± {half_width(means):.1f}, +" in line and line.endswith("untrained: better")
    assert main(command) == 0
    assert capsys.readouterr().out == printed
    assert main(["report", str(tmp_path)]) == 0
    assert f" ± {half_width(means):.1f} %" in (tmp_path / "report.html").read_text(encoding="utf-8")
