"""A folder with small, made-up versions of every file that the manual's examples name."""

import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
from PIL import Image

RANDOM = np.random.default_rng(0)
LOOKS = RANDOM.integers(216, size=(200, 4, 4, 3))
SHOTS = list(product([*range(1, 21), *range(101, 109)], range(4)))


def draw(path, label):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = LOOKS[label].repeat(8, 0).repeat(8, 1) + RANDOM.integers(40, size=(32, 32, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def photos(folder):
    for label, shot in SHOTS:
        for place in (f"photos/{label}/", f"more_photos/{label}/", f"catalogue/{label}_"):
            draw(folder / f"{place}{shot}.jpg", label)
    for name in ("a", "b", "new", "other"):
        draw(folder / f"{name}.jpg", 1)
    rows = (f"{c},photos/{c}/{shot}.jpg,{'train,,' if c <= 100 else 'validation,1,1'}" for c, shot in SHOTS)
    write(folder / "df.csv", ["label,path,split,is_query,is_gallery", *rows])  # open-metric-learning's table


def benchmarks(folder):
    cub, cars, sop, inshop = (folder / name for name in ("CUB_200_2011", "cars196", "sop", "inshop"))
    for place in (cub / "images", cars / "car_data/train", sop, inshop / "img"):
        shutil.copytree(folder / "photos", place)
    rows = [(number, label, f"{label}/{shot}.jpg") for number, (label, shot) in enumerate(SHOTS, 1)]
    write(cub / "images.txt", (f"{number} {path}" for number, _, path in rows))
    write(cub / "image_class_labels.txt", (f"{number} {label}" for number, label, _ in rows))
    write(cub / "classes.txt", (f"{label} bird{label}" for label in range(1, 201)))

    write(cars / "names.csv", range(1, 197))
    write(cars / "anno_train.csv", (f"{shot}.jpg,1,1,32,32,{label}" for label, shot in SHOTS))
    write(cars / "anno_test.csv", [])

    for name, is_test in (("train", False), ("test", True)):
        lines = (f"{number} {label} 1 {path}" for number, label, path in rows if (label > 100) == is_test)
        write(sop / f"Ebay_{name}.txt", ["image_id class_id super_class_id path", *lines])

    lines = (f"img/{p} id_{c} {'train' if c <= 100 else ('query', 'gallery')[n % 2]}" for n, c, p in rows)
    write(inshop / "list_eval_partition.txt", [len(rows), "image_name item_id evaluation_status", *lines])


def tables(folder):
    labels = np.arange(240) % 6
    X = RANDOM.normal(size=(6, 5))[labels] + 0.5 * RANDOM.normal(size=(240, 5))
    for name, rows in (("test", slice(None)), ("queries", slice(60)), ("shop", slice(60, None))):
        np.savez(folder / f"{name}.npz", embeddings=X[rows], labels=labels[rows])
    np.savez(folder / "usps.npz", x_train=X[60:], y_train=labels[60:], x_test=X[:60], y_test=labels[:60])
    frame = pd.DataFrame(X, columns=list("abcde"))
    frame.assign(**{"class": np.array(list("ABCDEF"))[labels]}).to_csv(folder / "letter.csv", index=False)
    frame.assign(strength=X.sum(1)).to_csv(folder / "concrete.csv", index=False)
    frame[:5].to_csv(folder / "new.csv", index=False)


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for make in (photos, benchmarks, tables):
        make(folder)
    return folder


@pytest.fixture
def workspace(template, tmp_path, monkeypatch):
    """The current folder, with the files."""
    folder = shutil.copytree(template, tmp_path / "work")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    return folder
