"""From a folder of photos to a search, through the command line, with a run that was really trained."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from metriclab.cli.main import main


def draw(path, label, take):
    patches = np.random.default_rng(label).integers(256, size=(4, 4, 3))
    pixels = (patches + np.random.default_rng([label, take]).normal(0, 45, patches.shape)).clip(0, 255)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).resize((44, 36), Image.Resampling.BILINEAR).save(path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    for label in range(30):
        for take in range(5):
            draw(folder / f"photos/{label:03}/{take}.png", label, take)
    overrides = ["data=folder", f"data.root={folder}/photos", f"run_dir={folder}/run", "backbone=tiny"]
    assert main(["train", *overrides, "trainer.max_steps=20", "trainer.accelerator=cpu"]) == 0
    assert (
        main(["index", f"{folder}/run", f"{folder}/photos", "-o", f"{folder}/shop.index", "--device=cpu"])
        == 0
    )
    return folder


@pytest.fixture
def call(trained, tmp_path, monkeypatch, capsys):
    """Run a command in a copy of the folder, and give what it printed."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "Vögel (2024), neu"))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def call(command, code=0):
        capsys.readouterr()
        assert main(command.split()) == code
        return capsys.readouterr()

    return call


def test_embed_writes_what_training_scored_and_evaluate_reads(call, tmp_path):
    call("embed run photos -o all.npz")
    found, test = np.load("all.npz"), np.load("run/test.npz")
    assert found["embeddings"].dtype == np.float32 and found["labels"].dtype.kind == "U"
    assert all(map(os.path.isfile, found["paths"]))
    ours = found["embeddings"][np.isin(found["labels"], test["labels"])]
    assert np.vecdot(ours, test["embeddings"]).min() > 0.999  # training may have computed in bf16
    assert json.loads(call("evaluate all.npz --json").out)["queries"] == 150
    assert "150 added" in call("index run all.npz -o other.index").out
    assert len(json.loads(call("search shop.index all.npz --json").out)) == 150


def test_evaluate_embeds_photos_itself(call):
    call("embed run photos -o all.npz")
    expected = json.loads(call("evaluate all.npz --json").out)
    shutil.copy("photos/001/0.png", "photos/loose.png")
    printed = call("evaluate run photos --json")
    assert json.loads(printed.out) == expected and "1 image(s) with no label" in printed.err

    # Only the last two rows share a group, and so may not find each other.
    for name, take in [("queries.csv", 0), ("gallery.csv", 1)]:
        Path(name).write_text(f"path,label,group\nphotos/001/{take}.png,a,\nphotos/002/{take}.png,b,shoot\n")
    scores = json.loads(call("evaluate run queries.csv --gallery gallery.csv --json").out)
    assert (scores["queries"], scores["skipped"]) == (1, 1)


def test_search_prints_json_or_text(call):
    printed = call("search shop.index photos/007/0.png photos/008 -k 2 --json --picture out/found.jpg")
    results = json.loads(printed.out)
    assert [result["label"] for result in results] == ["007"] + ["008"] * 5
    assert (
        list(results[0]) == ["query", "label", "matches", "nearest", "confidence"]
        and results[0]["query"] == "photos/007/0.png"
    )
    best, _ = results[0]["matches"]
    assert list(best) == ["path", "label", "similarity"] and best["similarity"] == pytest.approx(1)
    assert "5% false matches on 20 validation photos" in printed.err and "on test classes" in printed.err
    assert Image.open("out/found.jpg").format == "JPEG"

    Image.new("RGB", (30, 30), "grey").save("grey.png")
    assert call("search shop.index grey.png --threshold 0.999").out.startswith(
        "grey.png: no match; nearest is 0"
    )
    assert json.loads(call("search shop.index grey.png --threshold 0.999 --json").out)[0]["label"] is None


def test_index_reports_changes_duplicates_and_suspects(call):
    shutil.copy("photos/001/0.png", "photos/002/copy.png")
    shutil.copy("run/model.json", "photos/002/broken.jpg")
    printed = call("index run photos -o shop.index")
    assert printed.out.startswith("1 added, 0 changed, 0 removed, 150 unchanged; 0 embedded.")
    assert "002/broken.jpg" in printed.err
    report = json.loads(call("index shop.index --duplicates 0.9999 --suspects 1 --json").out)
    assert [[photo["label"] for photo in same] for same in report["duplicates"]] == [["001", "002"]]
    assert any(suspect["path"].endswith("copy.png") for suspect in report["suspects"])
    assert "copy.png  002, among 001" in call("index shop.index --duplicates --suspects 1").out


def test_cheaper_forms_print_their_cost_and_are_remembered(call):
    printed = call("index run photos -o small.index --precision int8 --dim 16 --codes int8").out
    assert (
        "With int8, on 20 held-out photos" in printed
        and "With 16 dimensions in int8, on 20 held-out" in printed
    )
    assert "20 validation photos" in printed
    draw(Path("photos/new/0.png"), 99, 0)
    assert "151 photos as 16 dimensions in int8" in call("index run photos -o small.index").out
    (result,) = json.loads(call("search small.index photos/new/0.png --json").out)
    assert result["matches"][0]["similarity"] == pytest.approx(1, abs=0.01) and result["nearest"] == "new"
    assert "--rebuild" in call("index run photos -o small.index --dim 32", code=2).err
    assert "--rebuild" in call("index run photos -o shop.index --precision int8", code=2).err
    assert "calibrated in int8" in call("search small.index photos/001 --precision 32", code=2).err
    assert "0 embedded" in call("index run photos/001 -o shop.index --prune --codes binary").out

    assert "MAP@R goes from" in call("embed run photos -o int8.npz --precision int8").err
    call("embed run photos -o whole.npz")
    quantised, whole = (np.load(name)["embeddings"] for name in ("int8.npz", "whole.npz"))
    assert 0.95 < np.vecdot(quantised, whole).mean() < 0.999999
    assert "MAP@R goes from" in call("export run -o int8.onnx --precision int8").err
    assert b"QuantizeLinear" in Path("int8.onnx").read_bytes()


def test_a_backbones_name_stands_for_its_untrained_model(call):
    assert "5 added" in call("index tiny photos/001 -o plain.index").out
    assert "Exporting" not in call("embed tiny photos -o plain.npz").err
    results = json.loads(call("search plain.index plain.npz --json").out)
    assert results[5]["matches"][0]["path"] == results[5]["query"]
    assert "of these photos" in call("embed tiny photos -o plain.npz --precision int8").err
    assert "no run folder" in call("embed timm photos -o plain.npz", code=2).err


def test_calibrating_on_queries_lasts_through_updates(call):
    for label in range(20, 45):
        for take in (7, 8):
            draw(Path(f"phone/{label:03}/{take}.png"), label, take)
    assert "on 50 of your queries" in call("index shop.index --calibrate phone").out
    threshold = json.loads(call("index run photos -o shop.index --json").out)["threshold"]
    assert (threshold["false_matches"]["photos"], threshold["false_rejections"]["photos"]) == (30, 20)
    assert "19 or more labelled" in call("index shop.index --calibrate phone/020", code=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_odd_file_names_need_no_labels_and_stay_on_their_line(call):
    Path("loose").mkdir()
    shutil.copy("photos/001/0.png", name := os.fsdecode(b"loose/\xff\n\x1b[red].png"))
    call("embed run loose -o loose.npz")
    assert np.load("loose.npz")["labels"].tolist() == [""]
    call("index run loose -o loose.index")
    assert call("search loose.index loose --picture found.png").out.count(r"\udcff\n\x1b[red].png") == 2
    assert json.loads(call("search loose.index loose --json").out)[0]["matches"][0]["path"].endswith(name)


def test_export_needs_only_the_index(call):
    for _ in range(2):  # the second replaces the first
        assert "Wrote shop.onnx" in call("export shop.index -o shop.onnx").out
    assert onnxruntime.InferenceSession("shop.onnx").get_inputs()[0].shape == ["batch", 3, 32, 32]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("embed nowhere photos -o a.npz", "no run folder"),
        ("embed run nowhere -o a.npz", "no folder or CSV"),
        ("embed run photos -o photos", "is a folder"),
        ("embed run photos -o run/model.json", "must end in .npz"),
        ("embed run run/val.npz -o a.npz", "takes images"),
        ("evaluate run", "IMAGES"),
        ("evaluate run photos/001", "no labels"),
        ("index run photos", "-o INDEX"),
        ("index run", "`metriclab index run IMAGES -o INDEX`"),
        ("index run run -o shop.index", "no images"),
        ("search run photos/001/0.png", "`metriclab index run IMAGES -o INDEX`"),
        ("embed run photos -o shop.index/a.npz", "shop.index is a file"),
        ("search photos/001/0.png shop.index", "not a metriclab index"),
        ("search shop.index a.jpg b.jpg", "no photo at a.jpg"),
        ("search shop.index photos/001 -k 0", "k must"),
        ("search shop.index photos/001/0.png --picture photos/001/0.png", "is an input"),
        ("index run photos -o a.index --dim 9999", "dim must be at most"),
        ("index run photos -o a.index --dim 12 --codes binary", "multiple of 8"),
        ("index run photos -o a.index --codes int4", "Unknown codes"),
        ("export run -o shop.index", "must end in .onnx"),
    ],
)
def test_mistakes_are_explained(call, command, message):
    printed = call(command, code=2)
    assert message in printed.err and not printed.out


WRITERS = {
    "out.npz": "embed run photos/001 -o",
    "out.index": "index run photos/001 --rebuild -o",
    "out.png": "search shop.index photos/001 --picture",
    "out.webp": "search shop.index photos/001 --picture",
    "photos/001/out.jpg": "search shop.index photos/001 --picture",
    "classes.csv": "evaluate run/test.npz --per-class",
    "queries.csv": "evaluate run/test.npz --per-query",
    "table.csv": "report run -o",
    "table.md": "report run -o",
}


@pytest.mark.parametrize(("name", "command"), WRITERS.items())
def test_an_output_replaces_its_own_kind_and_nothing_else(call, name, command):
    assert call(f"{command} {name}").out == call(f"{command} {name}").out
    if name.endswith(".npz"):
        np.savez(name, embeddings=np.eye(2), labels=[0, 1])
    elif "--picture" in command:
        Image.new("RGB", (9, 9)).save(name)
    else:
        Path(name).write_text('"label","path"\n"a","a.jpg"\n')
    mine = Path(name).read_bytes()
    assert f"{name} exists and is not" in call(f"{command} {name}", code=2).err
    assert Path(name).read_bytes() == mine


def test_no_output_takes_a_name_of_a_run(call):
    Path("link.npz").symlink_to("run/val.npz")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    for command in [
        "embed run photos -o link.npz",
        "embed run photos -o run/gallery.npz",
        "evaluate run/test.npz --per-class run/model.safetensors",
        "index run photos --rebuild -o run/model.safetensors",
        "report run -o run/curves.csv",
    ]:
        assert "own files" in call(command, code=2).err
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
