"""`report --metrics`, and several data sets side by side."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from metriclab.cli.main import main
from metriclab.evaluation import evaluate
from metriclab.reports.comparison import compare
from metriclab.reports.pictures import read_pictures
from metriclab.reports.side_by_side import SideBySide
from tests.reports.fake_runs import photos, scored_run, scores, seeded_runs, whole_run, write_sweep

FORMATS = ["t.tex", "t.md", "t.txt", "t.html", "t.csv"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(name, *metrics):
    assert main(["report", "runs", *["--metrics"] * bool(metrics), *metrics, "-o", name]) == 0
    return Path(name).read_text(encoding="utf-8-sig")


def on(data, loss, values, name="", **settings):
    settings = {"data.root": f"/photos/{data}"} | settings
    seeded_runs(Path("runs", data, loss + name), values, loss=loss, split=f"{data:x<16}", settings=settings)


def lines():
    found = SideBySide.of(compare([Path("runs")])).lines
    return {name: [row and row.estimate("map@r").mean for row in rows] for name, rows in found.items()}


@pytest.fixture
def two_data_sets():
    on("birds", "lmnn", [0.3, 0.32])
    on("birds", "contrastive", [0.2, 0.22])
    on("cars_2", "lmnn", [0.4], **{"optimizer.lr": 0.5})
    on("cars_2", "contrastive", [0.5])
    on("cars_2", "supcon", [0.45], **{"loss.default_miner": "all"})


def test_latex_groups_the_columns_and_marks_each_ones_best(two_data_sets):
    table = report("t.tex", "map@r", "r_precision").partition(r"\end{table}")[0]
    assert table.partition("\\toprule\n")[2].splitlines()[:-2] == [
        r"& \multicolumn{2}{c}{birds} & \multicolumn{2}{c}{cars\_2} \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}",
        r"Run & MAP@R & R-precision & MAP@R & R-precision \\",
        r"\midrule",
        r"loss=lmnn & \textbf{31.00 $\pm$ 12.71} & \textbf{41.00 $\pm$ 12.71} & 40.00 & 50.00 \\",
        r"loss=contrastive & 21.00 $\pm$ 12.71 & 31.00 $\pm$ 12.71 & \textbf{50.00} & \textbf{60.00} \\",
        r"loss=supcon & -- & -- & 45.00 & 55.00 \\",
        r"\midrule",
        r"untrained & 10.00 & 20.00 & 10.00 & 20.00 \\",
    ]
    assert "{lrrrr}" in table and "Seeds for each score: 1 to 2." in table and "optimizer.lr" in table


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("t.md", r"\| loss=contrastive +\| +21.00 ± 12.71 +\| +\*\*50.00\*\* \|"),
        ("t.txt", r"Run +birds MAP@R +cars_2 MAP@R\n"),
        ("t.html", r"(?s)Side by side.*?loss=contrastive</td>\s*<td>21.00 .{,60}<td><b>50.00</b>"),
    ],
)
def test_the_other_formats_have_it_too_and_can_be_written_again(two_data_sets, name, pattern):
    report(name)
    assert re.search(pattern, report(name, "MAP@R"))


def test_a_setting_that_tells_rows_apart_anywhere_does_so_everywhere():
    on("birds", "lmnn", [0.3], **{"loss.margin": 0.1})
    on("birds", "lmnn", [0.2], "2")
    on("cars", "lmnn", [0.4])
    assert lines() == {"loss.margin=0.1": [0.3, None], "loss.margin=0.2": [0.2, 0.4], "untrained": [0.1, 0.1]}


def test_different_methods_never_share_a_line_and_swept_data_names_none():
    on("birds", "lmnn", [0.3], **{"data.fold": 0})
    on("cars", "contrastive", [0.4], **{"data.fold": 1})
    write_sweep(Path("runs"), ("birds", "done", "", ["data.fold=0"]))
    assert lines() == {"loss=lmnn": [0.3, None], "loss=contrastive": [None, 0.4], "untrained": [0.1, 0.1]}


def test_a_recipes_versions_for_each_data_set_share_a_line():
    for data, kind, value in [("cub", "a", 0.4), ("cub", "b", 0.3), ("cars", "a", 0.2), ("cars", "b", 0.5)]:
        recipe = {"choices.data": data, "choices.experiment": f"{data}_{kind}", "optimizer.lr": value}
        on(data, "lmnn", [value], kind, **recipe)
    assert lines() == {"experiment=*_a": [0.2, 0.4], "experiment=*_b": [0.5, 0.3], "untrained": [0.1, 0.1]}


def test_validation_scores_do_not_stand_beside_test_scores():
    on("birds", "lmnn", [0.3])
    scored_run(Path("runs/trial"), 0.3, metrics={"test": None, "baseline": None})
    assert "Side by side" not in report("t.md")


def test_ties_are_all_bold_and_a_score_that_a_seed_lacks_is_a_dash():
    for name, seed, extra in [("a", 0, 0.5), ("b", 0, 0.5), ("c", 0, 0.9), ("c", 1, None)]:
        test = scores(0.3) | ({"own": extra} if extra else {})
        scored_run(Path("runs", f"{name}{seed}"), 0.3, loss=name, seed=seed, metrics={"test": test})
    table = report("t.md", "own")
    assert table.count("**50.00**") == 2 and "90.00" not in table and "A dash stands" in table


@pytest.mark.parametrize("name", FORMATS)
def test_missing_scores_come_from_the_stored_embeddings(name, tmp_path):
    labels = list("abcdef") * 5
    queries, embeddings = photos(tmp_path / "queries", labels, groups=list(map(str, np.arange(30) // 2)))
    whole_run(Path("runs/run"), queries, embeddings)
    asked = ["recall@3", "nmi", "map", "tar@far=0.1"]
    settings = {"ks": [3], "extras": ["nmi", "map"], "fars": [0.1], "groups": queries.groups}
    expected, text = evaluate(embeddings, labels, **settings), report(name, *asked)
    if name == "t.csv":
        trained, untrained = csv.DictReader(text.splitlines())
        assert {key: float(trained[key]) for key in asked} == {key: expected[key] for key in asked}
        assert untrained["nmi"] == "" and "recall@1" not in trained
    else:
        assert all(f"{100 * expected[key]:.1f}"[:-1] in text for key in asked)
        assert "Recall@3" in text and "Recall@1" not in text.partition("<details>")[0]


def test_a_gallery_is_searched_and_one_runs_page_takes_the_scores(tmp_path):
    queries, gallery = (photos(tmp_path / str(seed), list("abcdef") * 3, seed=seed) for seed in (0, 1))
    whole_run(Path("runs"), *queries, *gallery)
    expected = evaluate(queries[1], queries[0].labels, gallery[1], gallery[0].labels, extras=["mrr"])["mrr"]
    assert re.search(rf'MRR</div>\s*<div class="figure">{100 * expected:.1f}<', report("t.html", "mrr"))


def test_scores_and_pictures_follow_the_camera_protocol(tmp_path):
    samples, embeddings = photos(tmp_path / "photos", [*"abcde", "junk", "distractor"] * 6)
    samples = replace(samples, cameras=(np.arange(42) % 2).astype(str))
    run = whole_run(Path("runs"), samples, embeddings, settings={"evaluator.rerank": "query_expansion"})
    options = {"ks": [3], "cameras": samples.cameras, "rerank": "query_expansion", "per_query": True}
    expected, asked = evaluate(embeddings, samples.labels, **options), ["recall@3", "reranked_map"]
    row = next(csv.DictReader(report("t.csv", *asked).splitlines()))
    assert [float(row[key]) for key in asked] == pytest.approx([expected[key] for key in asked])
    for example in read_pictures(run).examples:
        assert example.map_at_r == pytest.approx(expected["per_query"][int(example.query.path[:-4])]["map@r"])
        assert example.relevant == 3 and "junk" not in [each.label for each in example.neighbours]
    assert "Map of the embeddings" in report("t.html")


def test_runs_that_were_reranked_in_different_ways_are_not_averaged():
    for seed, method in enumerate(["k_reciprocal", "query_expansion"]):
        scored_run(Path("runs", method), 0.3, seed=seed, settings={"evaluator.rerank": method})
    assert report("t.txt").count("evaluator.rerank=") == 2


def test_embeddings_that_do_not_give_the_runs_scores_are_not_used(tmp_path, capsys):
    run = whole_run(Path("runs"), *photos(tmp_path / "photos", list("abcdef") * 3))
    run.finish(run.metrics() | {"test": scores(0.01)})
    assert main(["report", "runs", "--metrics", "nmi"]) == 2
    assert "No run has nmi" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("score", "message"),
    [
        ("recal@1", "Did you mean 'recall@1'"),
        ("queries", "Unknown score"),
        ("recall@5", "No run has recall@5"),
    ],
)
def test_a_score_that_cannot_be_had_is_refused_in_a_line(two_data_sets, capsys, score, message):
    assert main(["report", "runs", "--metrics", score, "-o", "t.tex"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("t.tex").exists()
