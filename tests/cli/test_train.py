import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from metriclab.cli.main import main


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=600)


@pytest.fixture
def photos(tmp_path):
    root, random = tmp_path / "Vögel (2024), neu", np.random.default_rng(0)
    for number in range(48):
        (root / f"bird {number // 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(20, 30, 3), dtype=np.uint8)).save(
            root / f"bird {number // 4}/{number}.jpg"
        )
    return root


def test_a_wheel_trains_from_another_folder_and_says_only_what_matters(tmp_path, few_glyphs):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path), cwd=Path(__file__).parents[2])
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    assert (tmp_path / "metriclab" / "configs" / "train.yaml").is_file()

    done = python("-m", "metriclab", "train", *few_glyphs, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    metrics = json.loads((folder / "metrics.json").read_text())
    table = {line[:10].strip(): line.split() for line in done.stdout.splitlines()}
    assert table["untrained"][-1] == f"{100 * metrics['baseline']['map@r']:.1f}"
    assert table["this run"][-1] == f"{100 * metrics['test']['map@r']:.1f}"
    assert done.stdout.rstrip().endswith(folder.name)
    assert len(done.stderr.splitlines()) <= 12 and "warn" not in done.stderr.lower()


def test_help_lists_the_choices_and_loads_no_torch(tmp_path):
    done = python("-X", "importtime", "-m", "metriclab", "train", "--help", cwd=tmp_path)
    assert "stochastic_class" in done.stdout
    assert not any(name in done.stderr for name in ("torch", "numpy", "hydra"))


def test_a_wrong_path_is_one_line_and_exit_code_2(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "data=cub", "data.root=nowhere"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "nowhere" in line
    assert not list(tmp_path.iterdir())


def test_flags_may_stand_between_overrides(capsys):
    assert main(["train", "seed=3", "--cfg", "batch_size=12"]) == 0
    assert "seed: 3\n" in (printed := capsys.readouterr().out) and "batch_size: 12\n" in printed


def test_a_folder_of_other_things_is_never_written_to(photos, vectors, capsys):
    before = sorted(photos.rglob("*"))
    assert main(["train", *vectors, f"run_dir={photos}"]) == 2
    assert "Choose another run_dir" in capsys.readouterr().err
    assert sorted(photos.rglob("*")) == before


@pytest.mark.parametrize("mistake", ["per_class=1", "init_from=nowhere", "head=lmnn head.dim=512"])
def test_check_refuses_what_train_would(mistake, photos, capsys):
    assert main(["check", "data=folder", f"data.root={photos}", "backbone=tiny", *mistake.split()]) == 2
    assert "Training can start" not in capsys.readouterr().out


def test_embedded_photos_keep_their_split_and_may_lack_a_label(photos, tmp_path, train):
    run = train("data=folder", f"data.root={photos}", "backbone=tiny", "trainer.max_steps=0")
    rows = [
        f"{path},{path.parent.name},{'test' if path.parent.name < 'bird 2' else 'train'}"
        for path in sorted(photos.glob("*/*"))
    ]
    (tmp_path / "own.csv").write_text(
        "\n".join(["path,label,split", *(f'"{row}'.replace(".jpg", '.jpg"') for row in rows)]),
        encoding="utf-8",
    )
    assert main(["embed", str(run.path), str(tmp_path / "own.csv"), "-o", str(tmp_path / "own.npz")]) == 0
    head = train("data=vectors", f"data.root={tmp_path / 'own.npz'}", "trainer.max_steps=0")
    assert set(np.load(head.embeddings_file("test"))["labels"]) == {"bird 0", "bird 1", "bird 10", "bird 11"}

    Image.new("RGB", (9, 9)).save(photos / "loose.jpg")
    assert main(["embed", str(run.path), str(photos), "-o", str(tmp_path / "all.npz")]) == 0
    assert main(["evaluate", str(tmp_path / "all.npz")]) == 0


def test_check_and_train_agree_on_broken_files(photos, tmp_path, capsys):
    data = [
        "data=folder",
        f"data.root={photos}",
        "backbone=tiny",
        "trainer.max_steps=2",
        f"run_dir={tmp_path / 'run'}",
    ]
    assert main(["check", *data]) == 0
    assert "Training can start" in capsys.readouterr().out

    broken = [photos / "bird 0" / "1.jpg", photos / "bird 5" / "21.jpg"]
    for path in broken:
        path.write_bytes(path.read_bytes()[:800])
    for command, extra, code in [("check", [], 2), ("train", [], 2), ("train", ["data.skip_broken=true"], 0)]:
        assert main([command, *data, *extra]) == code
        said = "".join(capsys.readouterr())
        assert "bird 0/1.jpg" in said and "bird 5/21.jpg" in said
