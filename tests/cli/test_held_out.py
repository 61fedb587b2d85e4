"""Held out means never trained on, and no score counts a copy as a match."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from metriclab.cli.main import main

QUICK = ("trainer.max_steps=2", "batch_size=8", "trainer.accelerator=cpu", "trainer.precision=32")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def catalogue(products, shots=4, name="p{}", **columns):
    """Noise, but the same for one product in every catalogue."""
    vectors = np.vstack([np.random.default_rng(number).normal(size=(shots, 8)) for number in products])
    return save(vectors, np.repeat([name.format(number) for number in products], shots), **columns)


def save(vectors, labels, **columns):
    np.savez("data.npz", embeddings=vectors, labels=labels, **columns)
    return "data=vectors", "data.root=data.npz"


def train(run, *overrides):
    """The run's metrics, and the classes of each part."""
    assert main(["train", *QUICK, f"run_dir={run}", *overrides]) == 0
    return read(run, "metrics"), {part: set(names) for part, names in read(run, "split")["classes"].items()}


def read(run, name):
    return json.loads(Path(run, f"{name}.json").read_text())


def test_classes_keep_their_part_when_the_catalogue_changes():
    _, old = train("old", *catalogue(range(100)))
    _, new = train("new", *catalogue(range(6, 113)))
    assert sum(len(old[part] & new[part]) for part in old) >= 92
    assert 16 <= len(old["test"]) <= 24


@pytest.mark.parametrize("name", ["p{}", "renamed {}"])
def test_nothing_that_an_ancestor_trained_on_is_held_out(name, capsys):
    _, first = train("first", *catalogue(range(100)))
    assert "\nuntrained " in capsys.readouterr().out
    _, second = train("second", *catalogue(range(80, 140)), "init_from=first")
    metrics, third = train(
        "third", *catalogue(range(150), name=name), "init_from=second", "data.split_seed=5"
    )
    trained = first["train"] | second["train"]
    assert set(read("second", "model")["trained_on"]["classes"]) == trained
    assert not {name.format(label[1:]) for label in trained} & (third["test"] | third["val"])
    assert min(len(third["test"]), len(third["val"])) >= 10
    assert (metrics["test_classes_seen"], metrics["baseline_is"]) == (False, "inherited")
    printed = capsys.readouterr().out
    assert "\ninherited " in printed and "untrained" not in printed


@pytest.mark.parametrize("columns", [{}, {"splits": ["train"] * 80 + ["test"] * 40}])
def test_a_test_that_cannot_avoid_inherited_classes_says_so(columns, capsys):
    train("all", *catalogue(range(30)), "data.val_fraction=0", "data.test_fraction=0")
    metrics, _ = train("next", *catalogue(range(30), **columns), "init_from=all")
    assert metrics["test_classes_seen"] and "test classes are not unseen" in capsys.readouterr().err


def test_inherited_images_stay_out_of_a_split_by_image():
    data = catalogue(range(3), shots=40)
    train("first", *data)
    train("second", *data, "init_from=first", "data.split_seed=1")
    assert not set(read("first", "split")["rows"]["train"]) & set(read("second", "split")["rows"]["test"])


def test_a_released_run_guarantees_no_unseen_class_and_its_sweep_keeps_its_split():
    shutil.unpack_archive(Path(__file__).parents[1] / "runs/format1.zip")
    photos = ("data=folder", "data.root=photos", "data.image_size=16", "backbone=tiny")
    metrics, _ = train("next", *photos, "init_from=finished")
    assert metrics["test_classes_seen"] and train("last", *photos, "init_from=next")[0]["test_classes_seen"]

    shutil.copytree("finished", "sweep/seed=0")
    Path("sweep/sweep.json").write_text('{"format": 1, "jobs": []}')
    assert main(["train", "-m", *QUICK, *photos, "seed=1,2", "run_dir=sweep"]) == 0
    assert len({read(f"sweep/seed={seed}", "run")["fingerprint"] for seed in range(3)}) == 1


def test_a_run_goes_on_with_the_split_that_it_stored(monkeypatch):
    data = catalogue(range(100))
    first = train("run", *data)
    Path("run/metrics.json").unlink()
    monkeypatch.setattr("metriclab.data.holdout.SLACK", 0)  # as a later release might
    assert train("run", *data) == first
    assert train("other", *data)[1] != first[1]


def test_resized_and_recompressed_copies_never_match(capsys):
    for product in range(20):
        (folder := Path("photos", str(product))).mkdir(parents=True)
        for shot in range(2):
            coarse = np.random.default_rng([product, shot]).integers(256, size=(6, 6, 3), dtype=np.uint8)
            image = Image.fromarray(coarse).resize((96, 72))
            image.save(folder / f"{shot}.png")
            image.save(folder / f"{shot}_poor.jpg", quality=40)
            image.resize((48, 36)).save(folder / f"{shot}_small.jpg")
    metrics, _ = train("run", "data=folder", "data.root=photos", "backbone=tiny", "data.test_fraction=0.5")
    assert "Copies of another image: 80." in capsys.readouterr().err
    assert metrics["test"]["recall@1"] < 0.5 and metrics["val"]["recall@1"] < 1
    for part in ("val", "test"):
        with np.load(f"run/{part}.npz") as stored:
            assert set(np.unique(stored["groups"], return_counts=True)[1]) == {3}


def test_a_query_does_not_find_its_copy_in_the_gallery():
    vectors = np.random.default_rng(0).normal(size=(60, 3, 8))
    vectors[:, 1] = vectors[:, 0]
    splits = ["train"] * 60 + ["query", "gallery", "gallery"] * 40
    metrics, _ = train("run", *save(vectors.reshape(-1, 8), np.arange(180) // 3, splits=splits))
    assert metrics["test"]["recall@1"] < 0.3


@pytest.mark.parametrize(("classes", "sharing"), [(40, 12), (40, 40), (4, 4)])
def test_copies_under_several_labels_lie_in_one_part(classes, sharing):
    vectors = np.random.default_rng(0).normal(size=(classes, 12, 8))
    vectors[1:sharing, :3] = vectors[: sharing - 1, 3:6]
    vectors = vectors.reshape(-1, 8)
    train("run", *save(vectors, np.arange(len(vectors)) // 12))
    parts = [set(vectors[rows, 0]) for rows in read("run", "split")["rows"].values()]
    assert len(parts) == 3 and sum(map(len, parts)) == len(set().union(*parts))


@pytest.mark.parametrize(("label", "rows"), [("new_whale", 70), ("Unknown", 4)])
def test_a_catch_all_label_is_named_never_held_out_and_can_be_set_aside(label, rows, capsys):
    labels = [*np.repeat(np.arange(30), 4), *[label] * rows]
    data = save(np.random.default_rng(0).normal(size=(len(labels), 8)), labels)
    for fold in range(5):
        assert label in train(f"fold{fold}", *data, f"data.fold={fold}")[1]["train"]
    assert f"""'data.set_aside=["{label}"]'""" in capsys.readouterr().err
    assert label not in set().union(*train("aside", *data, f'data.set_aside=["{label}"]')[1].values())
    assert main(["check", *data, "data.detect_catch_all=false"]) == 0
    assert "catch-all" not in capsys.readouterr().out.split("vectors of")[-1]
    assert main(["check", *data, "data.set_aside=[whale]"]) == 2


def test_damaged_weights_are_refused_by_name(capsys):
    data = catalogue(range(30))
    train("run", *data, "data.val_fraction=0")
    weights = Path("run/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-8] + bytes(8))
    assert main(["embed", "run", "data.npz", "-o", "out.npz"]) == 2
    assert "model.safetensors is damaged" in capsys.readouterr().err


def test_a_copy_from_another_camera_does_not_join_the_cameras():
    vectors, labels = np.random.default_rng(0).normal(size=(120, 8)), np.arange(120) // 4
    vectors[1::4] = vectors[::4]
    metrics, parts = train("run", *save(vectors, labels, groups=np.arange(120) % 2))
    assert metrics["test"]["queries"] == 4 * len(parts["test"]) and metrics["test"]["recall@1"] < 0.5
    groups = np.load("run/test.npz")["groups"]
    assert len(set(groups)) == 2 and (groups[::4] == groups[1::4]).all()


def test_own_test_classes_that_train_under_other_labels_are_seen():
    vectors = np.random.default_rng(0).normal(size=(120, 8))
    vectors[100:] = vectors[:20]
    data = save(vectors, np.arange(120) // 4, splits=["train"] * 100 + ["test"] * 20)
    assert train("run", *data)[0]["test_classes_seen"]


def test_catch_alls_are_known_in_a_category_and_in_more_words(capsys):
    names = {
        "shoes/Other": 4,
        "Unknown species": 9,
        "not_identified": 9,
        "Unknown Pleasures": 4,
        "unknown 7": 9,
    }
    labels = np.repeat([*names, *range(40)], [*names.values(), *[4] * 40])
    assert main(["check", *save(np.random.default_rng(0).normal(size=(len(labels), 8)), labels)]) == 0
    assert '["Unknown species","not_identified","shoes/Other"]' in "".join(capsys.readouterr())
