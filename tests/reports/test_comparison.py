import shutil

import pytest
from scipy import stats

from metriclab.errors import InputError
from metriclab.reports.comparison import compare
from tests.reports.fake_runs import scored_run, seeded_runs, start_run, write_sweep


def rows_of(*paths):
    (table,) = compare(paths).tables
    return {row.name: row for row in table.rows}


def left_out(*paths):
    return {job.path.name: job.status for job in compare(paths).left_out}


def test_intervals_and_paired_differences_match_scipy(tmp_path):
    best, other = [0.31, 0.36, 0.33, 0.4], [0.3, 0.37, 0.29, 0.38]
    seeded_runs(tmp_path / "a", other, loss="contrastive")
    seeded_runs(tmp_path / "b", best, loss="lmnn")
    rows = rows_of(tmp_path)

    assert list(rows) == ["loss=lmnn", "loss=contrastive", "untrained"]
    for estimate, expected in [
        (rows["loss=lmnn"].estimate("map@r"), stats.ttest_1samp(best, 0)),
        (rows["loss=contrastive"].difference, stats.ttest_rel(other, best)),
    ]:
        interval = (estimate.mean - estimate.margin, estimate.mean + estimate.margin)
        assert interval == pytest.approx(tuple(expected.confidence_interval()))
    assert [row.verdict for row in rows.values()] == ["best", "within noise", "worse"]


def test_pairing_finds_a_steady_loss_that_the_seeds_spread_would_hide(tmp_path):
    seeded_runs(tmp_path / "a", [0.2, 0.3, 0.4], loss="lmnn")
    for name, (seed, value) in zip("xyz", [(2, 0.39), (0, 0.191), (1, 0.289)], strict=True):
        scored_run(tmp_path / name, value, seed=seed)
    assert rows_of(tmp_path)["loss=contrastive"].verdict == "worse"


def test_without_two_shared_seeds_there_is_no_verdict(tmp_path):
    seeded_runs(tmp_path / "a", [0.5, 0.52], loss="lmnn")
    scored_run(tmp_path / "b", 0.3, seed=1)
    row = rows_of(tmp_path)["loss=contrastive"]
    assert (row.estimate("map@r").margin, row.verdict) == (None, "too few seeds")
    assert row.difference.mean == pytest.approx(-0.21)


def test_other_splits_and_other_parts_get_their_own_tables(tmp_path):
    scored_run(tmp_path / "a", 0.3)
    scored_run(tmp_path / "b", 0.5, seed=1, split="b" * 16, settings={"data.split_seed": 1})
    scored_run(tmp_path / "c", 0.0, seed=2, metrics={"test": None, "baseline": None})
    tables = compare([tmp_path]).tables
    assert [table.rows[0].values("map@r") for table in tables] == [{0: 0.3}, {1: 0.5}, {2: 0.7}]
    assert (
        tables[1].title == "shop: test scores on 40 images in 4 classes (data.split_seed=1, split bbbbbbbb)"
    )
    assert "no test scores" in tables[2].notes[0]


def test_no_run_and_no_seed_counts_twice(tmp_path):
    seeded_runs(tmp_path / "runs", [0.3, 0.4])
    shutil.copytree(tmp_path / "runs/seed=0", tmp_path / "runs/seed=0 copy")
    (tmp_path / "link").symlink_to(tmp_path / "runs")
    (tmp_path / "runs/loop").symlink_to(tmp_path)
    paths = [tmp_path / "runs", tmp_path / "runs/seed=1", tmp_path / "link"]
    assert next(iter(rows_of(*paths).values())).values("map@r") == {0: 0.3, 1: 0.4}
    assert left_out(*paths) == {"seed=0 copy": "repeated"}


def test_where_and_how_a_run_was_scored_does_not_split_its_row(tmp_path):
    scored_run(tmp_path / "a", 0.3)
    moved = {"data.root": "/mnt/shop", "trainer.devices": 2, "evaluator.ks": [1, 5]}
    scored_run(tmp_path / "b", 0.4, seed=1, settings=moved)
    assert [len(row.runs) for row in rows_of(tmp_path).values()] == [2, 2]


@pytest.mark.parametrize(
    ("runs", "names"),
    [
        ([{}], ["loss=contrastive miner=all"]),
        ([{}, {"loss": "weighted_triplet"}], ["loss=contrastive", "loss=weighted_triplet"]),
        ([{}, {"miner": "random"}], ["miner=all", "miner=random"]),
        ([{}, {"loss": "lmnn", "miner": "hard"}], ["loss=contrastive miner=all", "loss=lmnn miner=hard"]),
        (
            [{}, {"settings": {"optimizer.lr": 3e-5, "optimizer.head_lr": 3e-5}}],
            ["optimizer.lr=0.001", "optimizer.lr=3e-05"],
        ),
        (
            [{}, {"settings": {"loss.margin": 0.5}}, {"loss": "lmnn"}],
            ["loss=contrastive loss.margin=0.2", "loss=contrastive loss.margin=0.5", "loss=lmnn"],
        ),
        (
            [{"settings": {"loss.margin": 0.30000001}}, {"settings": {"loss.margin": 0.30000002}}],
            ["loss.margin=0.30000001", "loss.margin=0.30000002"],
        ),
    ],
)
def test_rows_are_named_for_what_varies(tmp_path, runs, names):
    for index, described in enumerate(runs):
        scored_run(tmp_path / str(index), 0.5 - index / 10, **described)
    assert list(rows_of(tmp_path)) == [*names, "untrained"]


def test_a_sweeps_own_settings_name_its_rows(tmp_path):
    for rate in (1, 2):
        scored_run(tmp_path / str(rate), 1 / rate, settings={"loss.margin": rate / 10, "optimizer.lr": rate})
    write_sweep(tmp_path, *[(str(rate), "finished", None, [f"optimizer.lr={rate}"]) for rate in (1, 2)])
    assert list(rows_of(tmp_path))[:2] == ["optimizer.lr=1", "optimizer.lr=2"]


def test_a_swept_choice_of_none_is_named_once(tmp_path):
    for miner in ("none", "random"):
        scored_run(tmp_path / miner, 0.3, miner=miner)
    write_sweep(tmp_path, *[(miner, "finished", None, [f"miner={miner}"]) for miner in ("none", "random")])
    assert list(rows_of(tmp_path)) == ["miner=none", "miner=random", "untrained"]


def test_a_row_keeps_its_whole_name_when_its_neighbour_in_the_grid_is_missing(tmp_path):
    for index, (loss, rate) in enumerate([("lmnn", 1), ("lmnn", 2), ("contrastive", 2)]):
        scored_run(tmp_path / str(index), 0.3, loss=loss, settings={"optimizer.lr": rate})
    assert "loss=contrastive optimizer.lr=2" in rows_of(tmp_path)


def test_tuned_methods_read_by_method_and_trials_are_passed_over(tmp_path):
    for loss, rate in [("lmnn", 0.0123), ("contrastive", 0.0456)]:
        seeded_runs(
            tmp_path / loss, [0.3, 0.4], loss=loss, settings={"optimizer.lr": rate, "loss.margin": rate}
        )
        scored_run(tmp_path / loss / ".trials/0", 0.7, loss=loss)
    write_sweep(tmp_path, *[(loss, "finished", None, [f"loss={loss}"]) for loss in ("lmnn", "contrastive")])
    comparison = compare([tmp_path])
    assert set(rows_of(tmp_path)) == {"loss=lmnn", "loss=contrastive", "untrained"}
    assert comparison.tables[0].notes == ["The rows also differ in optimizer.lr."]
    assert not comparison.left_out


def test_each_backbone_has_its_own_baseline(tmp_path):
    seeded_runs(tmp_path / "a", [0.3, 0.4], baseline=0.2)
    for seed, baseline in enumerate([0.01, 0.03]):
        scored_run(tmp_path / f"b{seed}", 0.2, baseline, seed=seed, settings={"backbone.name": "tiny"})
    rows = rows_of(tmp_path)
    pretrained, random = (
        rows[f"untrained backbone.name={n}"].estimate("map@r") for n in ("resnet18", "tiny")
    )
    assert (pretrained.mean, pretrained.margin) == (0.2, None)
    assert (random.mean, random.margin) == pytest.approx((0.02, 0.127062), rel=1e-4)


def test_notes_say_when_training_did_not_help_and_when_test_classes_were_seen(tmp_path):
    scored_run(tmp_path / "a", 0.1, metrics={"kept": "baseline", "test_classes_seen": True})
    kept, seen = compare([tmp_path]).tables[0].notes
    assert "1 of 1 seeds" in kept
    assert "seen in training" in seen


def test_jobs_without_a_row_are_listed(tmp_path):
    scored_run(tmp_path / "done", 0.3)
    scored_run(tmp_path / "redone", 0.3, seed=1)
    scored_run(tmp_path / "blind", 0.3, seed=2, metrics={"val": None, "test": None, "baseline": None})
    start_run(tmp_path / "crashed")
    start_run(tmp_path / "running")
    statuses = {
        "done": "finished",
        "redone": "failed",
        "crashed": "failed",
        "odd": "skipped",
        "next": "pending",
    }
    write_sweep(tmp_path, *[(name, status, "why", []) for name, status in statuses.items()])
    assert left_out(tmp_path) == {
        "crashed": "failed",
        "odd": "skipped",
        "next": "unfinished",
        "running": "unfinished",
        "blind": "unscored",
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.json", "{"),
        ("metrics.json", '{"format": 99}'),
        ("metrics.json", '{"format": 1}'),
        ("run.json", "[]"),
        ("config.yaml", ""),
        ("config.yaml", "a: !!python/name:print"),
    ],
)
def test_a_damaged_run_does_not_hide_the_others(tmp_path, name, content):
    seeded_runs(tmp_path, [0.3, 0.4])
    (tmp_path / "seed=1" / name).write_text(content)
    comparison = compare([tmp_path])
    assert len(comparison.tables[0].rows[0].runs) == 1
    assert [(job.status, name in job.reason) for job in comparison.left_out] == [("unreadable", True)]


@pytest.mark.parametrize("content", ["{", '{"format": 1}', '{"format": 1, "jobs": [{}]}'])
def test_a_damaged_list_of_jobs_does_not_hide_the_runs(tmp_path, content):
    seeded_runs(tmp_path, [0.3, 0.4])
    (tmp_path / "sweep.json").write_text(content)
    assert len(compare([tmp_path]).tables[0].rows[0].runs) == 2
    assert left_out(tmp_path) == {"sweep.json": "unreadable"}


def test_a_path_without_runs_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for path, message in [("", "no runs"), ("file", "not a folder"), ("nowhere", "does not exist")]:
        with pytest.raises(InputError, match=message):
            compare([tmp_path / path])
