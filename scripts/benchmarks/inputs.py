"""The photos, models and tables that several sections use."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_classification

from metriclab.models.backbone import Backbone
from metriclab.models.embedder import Embedder, Head
from metriclab.runs.model import save_model

from .harness import Bench, Side, command

RESNET, DINO = "resnet18.tv_in1k", "vit_small_patch14_dinov2.lvd142m"
Split = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def photos(bench: Bench, count: int) -> Path:
    """A folder of `count` birds, 8 to a class."""
    folder, classes = bench.scratch / f"photos-{count}", sorted(bench.need("CUB_200_2011/images").iterdir())
    for path in [path for each in classes[:count] for path in sorted(each.glob("*.jpg"))[:8]][:count]:
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / path.parent.name / path.name)
    return folder


def saved_model(bench: Bench, name: str, size: int) -> tuple[Path, list]:
    """One pretrained network as a run's folder, and as the arguments of `peers.embedder`."""
    encoder = Backbone("timm", name).encoder("native", size, "squash")
    folder = bench.scratch / f"{name}-{size}"
    folder.mkdir(exist_ok=True)
    save_model(Embedder(encoder, Head(encoder.width, None)), folder)
    torch.save(encoder.network.body.state_dict(), folder / "trunk.pt")
    return folder, [name, size, str(folder / "trunk.pt")]


def table(bench: Bench, name: str) -> Split:
    """A real table's training and test rows. All but letter and usps hold out a random quarter."""
    if name == "usps":
        arrays = np.load(bench.need("tables/usps.npz"))
        return arrays["x_train"].astype(float), arrays["y_train"], arrays["x_test"], arrays["y_test"]
    frame = pd.read_csv(bench.need(f"tables/{name}.csv"))
    if name != "letter":
        frame = frame.sample(frac=1, random_state=100)
    X, y = pd.get_dummies(frame.iloc[:, :-1]).to_numpy(float), frame.iloc[:, -1]
    y, rows = (pd.factorize(y, sort=True)[0], 16_000) if name == "letter" else (y.to_numpy(), len(y) * 3 // 4)
    return X[:rows], y[:rows], X[rows:], y[rows:]


def generated(rows: int, width: int, classes: int) -> Split:
    options = {"n_informative": width // 4, "n_classes": classes, "class_sep": 2, "random_state": 0}
    X, y = make_classification(rows + 2_000, width, **options)
    return X[:rows], y[:rows], X[rows:], y[rows:]


def fit_command(bench: Bench, method: str, split: Split) -> tuple[Side, Path, Path]:
    """`metriclab fit` as a side, and the training and test files that it reads."""
    train, test = bench.scratch / "train.npz", bench.scratch / "test.npz"
    np.savez(train, X=split[0], y=split[1])
    np.savez(test, X=split[2], y=split[3])
    words = "-m", "metriclab", "fit", method, train, "--target", "y", "--test", test, "--json"
    return command(*words, read=lambda text: 100 * json.loads(text)["error"]), train, test
