"""`embed`, `evaluate` and `index` read data as training does."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from metriclab import load
from metriclab.cli.main import main
from metriclab.serving import Index


def draw(path, seed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    patches = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    Image.fromarray(patches).resize((48, 48), Image.Resampling.BICUBIC).save(path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("items")
    for number in range(80):
        draw(folder / f"photos/{number // 4}/{('front', 'back')[number % 2]}/{number}.png", number)
    data = ["data=folder", f"data.root={folder}/photos", "data.label_depth=1", "data.image_size=32"]
    quick = ["backbone=tiny", "trainer.max_steps=2", "batch_size=8", "trainer.accelerator=cpu"]
    assert main(["train", *data, *quick, f"run_dir={folder}/run"]) == 0
    return folder


@pytest.fixture
def call(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))

    def call(command, code=0):
        capsys.readouterr()
        assert main([*command.split(), "--device=cpu"]) == code
        return capsys.readouterr()

    return call


def test_the_settings_of_the_run_hold_unless_others_are_typed(call):
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["data"]["_target_"] = "never.imported"
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    assert "80 images in 20 classes (0, 1, 10 and 17 more)" in call("index run photos -o a.index").err
    assert Index("a.index", "cpu").search("photos/0/front/0.png")[0].matches[0].label == "0"
    for source, classes in {
        "run photos": 20,
        "a.index photos": 20,
        "run data=folder data.root=photos": 20,
        "run photos data.label_depth=2": 40,
        "run photos data.set_aside=[3,4]": 18,
    }.items():
        call(f"embed {source} -o out.npz")
        assert len(set(np.load("out.npz")["labels"])) == classes
    assert len(set(load("a.index", "cpu").embed_collection("photos").labels)) == 20
    assert (
        "Found 8 images in 2 classes"
        in call("embed run data=glyphs data.classes=2 data.per_class=4 -o g.npz").err
    )


@pytest.mark.parametrize("source", ["birds", "data=cub data.root=birds"])
def test_a_benchmark_is_scored_on_its_test_classes(call, source):
    classes = {number: (1, 101, 102)[number % 3] for number in range(9)}
    for number in classes:
        draw(f"birds/images/all/{number}.png", 100 + number)
    Path("birds/images.txt").write_text("".join(f"{n} all/{n}.png\n" for n in classes))
    Path("birds/image_class_labels.txt").write_text("".join(f"{n} {c}\n" for n, c in classes.items()))
    Path("birds/classes.txt").write_text("1 auk\n101 jay\n102 wren\n")
    printed = call(f"evaluate run {source} --json")
    assert json.loads(printed.out)["queries"] == 6 and "2 classes (jay, wren)" in printed.err
    assert "trained on" not in printed.err


def test_copies_never_match_and_trained_classes_are_named(call):
    trained = len(json.loads(Path("run/split.json").read_text())["classes"]["train"])
    call("index run photos -o a.index")
    for model in ("run", "a.index"):
        assert f"was trained on {trained} classes" in call(f"evaluate {model} photos").err
    for photo in list(Path("photos").rglob("*.png")):
        Image.open(photo).save(photo.with_suffix(".jpg"), quality=95)
    shutil.copytree("photos", "again")
    call("embed run photos -o all.npz")
    for source in ("run photos", "all.npz", "run photos --gallery again", "run photos --ignore-groups"):
        assert json.loads(call(f"evaluate {source} --json").out)["recall@1"] < 0.4  # they are noise


def test_a_catch_all_is_not_scored(call):
    Path("photos/0").rename("photos/unknown")
    assert json.loads(call("evaluate run photos --json").out)["queries"] == 76
    assert json.loads(call("evaluate run photos data.detect_catch_all=false --json").out)["queries"] == 80


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("photos data.label_dept=1", "data.label_depth"),
        ("photos data.label_depth=deep", "data.label_depth=deep"),
        ("photos data.set_aside=[nobody]", "nobody"),
        ("photos data.set_aside=3", "must be a list"),
        ("photos loss=arcface", "only settings"),
        ("data=cars", "data.root"),
        ("data.label_depth=1", "Name the images"),
        ("halves data.label_depth=null", "recur under"),
    ],
)
def test_mistakes_are_explained(call, words, message):
    for half in ("train", "extra"):
        shutil.copytree("photos", f"halves/{half}")
    assert message in call(f"evaluate run {words}", code=2).err
