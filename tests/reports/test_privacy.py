"""Reports are passed around: what they call things, and what they leave out."""

import pytest
import yaml

from metriclab.cli.main import main
from tests.reports.fake_runs import photos, scored_run, whole_run, write_sweep


def add_settings(folder, **settings):
    (folder.path / "config.yaml").write_text(yaml.safe_dump(folder.config() | settings))


@pytest.mark.parametrize("suffix", [".html", ".md", ".tex", ".txt", ".csv"])
def test_no_folder_above_the_runs_is_shown(tmp_path, monkeypatch, capsys, suffix):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home := tmp_path / "Jo Private"))
    for name in "ab":
        weights = {"backbone.weights": f"/home/secretive/{name}/best.pt"}
        add_settings(scored_run(home / "runs" / name, 0.3, settings=weights), init_from=f"{home}/{name}")
    scored_run(tmp_path / "disk/first", 0.2)
    scored_run(tmp_path / "disk/second", 0.2)
    (scored_run(home / "runs/hurt", 0.2).path / "metrics.json").write_text("{")
    write_sweep(home / "runs", ("job", "failed", f"No file {home}/x/a.csv or /mnt/secretive/b.csv", []))
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # the second replaces the first
        assert main(["report", str(home / "runs"), str(tmp_path / "disk"), "-o", f"t{suffix}"]) == 0
    printed = capsys.readouterr().out
    for text in (printed, (tmp_path / f"t{suffix}").read_text()):
        assert not any(word in text for word in ("Private", "secretive", tmp_path.name))
    assert "Failed: ~/runs/job (No file .../a.csv or .../b.csv)" in printed
    assert "same settings and seed as disk/first" in printed and "=.../a/best.pt" in printed


def test_a_run_page_names_its_inherited_model_and_no_folders(tmp_path, capsys):
    samples, embeddings = photos(tmp_path / "photos", list("aabbccdd"))
    object.__setattr__(samples, "paths", f"{samples.root}/" + samples.paths)
    add_settings(run := whole_run(tmp_path / "run", samples, embeddings), init_from=str(tmp_path / "base"))
    assert main(["report", str(run.path)]) == 0
    page, printed = (run.path / "report.html").read_text(), capsys.readouterr().out
    assert tmp_path.name not in page and ".../base" in page and ".../0.png" in page
    assert all("inherited" in text and "untrained" not in text for text in (page, printed))


def test_runs_of_other_code_are_not_seeds_of_one_row(tmp_path, capsys):
    for seed, code in enumerate(["before", "before", "after"]):
        add_settings(scored_run(tmp_path / f"{seed}", 0.3 + seed / 10, seed=seed), code=code)
    assert main(["report", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("code=")] == ["1", "2"]
    assert "The code differs" in printed
