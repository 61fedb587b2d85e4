import numpy as np
import pytest

from metriclab.cli.main import main
from tests.reports.fake_runs import scored_run, seeded_runs, start_run


@pytest.mark.parametrize(
    ("name", "sign"),
    [
        ("t.md", "| Run"),
        ("t.tex", r"\toprule"),
        ("t.CSV", '"map@r_ci95"'),
        ("t.html", "<table>"),
        ("t.txt", "---"),
    ],
)
def test_the_extension_chooses_the_format(tmp_path, capsys, name, sign):
    sweep, output = tmp_path / "Vögel (2024), neu", tmp_path / "new" / name
    seeded_runs(sweep, [0.3, 0.32, 0.34])
    assert main(["report", str(sweep), "-o", str(output)]) == 0
    assert "32.00 ± 4.97" in capsys.readouterr().out
    assert sign in output.read_text(encoding="utf-8")


def test_one_run_gives_a_page_unless_a_table_is_asked_for(tmp_path):
    run = scored_run(tmp_path / "run", 0.3).path
    assert main(["report", str(run), "-o", str(tmp_path / "t.md")]) == 0
    assert "| **30.00** |" in (tmp_path / "t.md").read_text(encoding="utf-8")
    assert not (run / "report.html").exists()
    assert main(["report", str(run)]) == 0
    assert "Test scores" in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "message"),
    [(["nowhere"], "does not exist"), (["sweep"], "None of these runs"), (["sweep", "-o", "t.pdf"], ".html")],
)
def test_mistakes_get_one_line(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    start_run(tmp_path / "sweep/unfinished")
    assert main(["report", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_reports_on_runs_that_were_really_trained(tmp_path, capsys):
    random, labels = np.random.default_rng(0), np.repeat(np.arange(30), 6)
    vectors = random.normal(size=(30, 8))[labels] + random.normal(size=(180, 8))
    np.savez(tmp_path / "items.npz", embeddings=vectors, labels=labels)
    shared = ["data=vectors", f"data.root={tmp_path / 'items.npz'}", "trainer.max_steps=2", "batch_size=16"]
    for name, loss, seed in [("a", "lmnn", 0), ("b", "lmnn", 1), ("c", "weighted_triplet", 0)]:
        assert main(["train", *shared, f"loss={loss}", f"seed={seed}", f"run_dir={tmp_path / name}"]) == 0
    capsys.readouterr()

    assert main(["report", str(tmp_path)]) == 0
    title, _, _, _, *rows = capsys.readouterr().out.splitlines()[:7]
    assert title == "items.npz: test scores on 36 vectors in 6 classes"
    assert dict(row.split()[:2] for row in rows) == {
        "loss=lmnn": "2",
        "loss=weighted_triplet": "1",
        "untrained": "2",
    }
    assert main(["report", str(tmp_path / "a"), "-o", str(tmp_path / "a.html")]) == 0
    assert "Map of the embeddings" in (tmp_path / "a.html").read_text(encoding="utf-8")
