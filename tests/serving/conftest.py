import numpy as np
import pytest
import torch
from PIL import Image

from metriclab import load
from metriclab.models.backbone import Backbone
from metriclab.models.embedder import Embedder, Head
from metriclab.runs.model import save_model
from metriclab.serving import Embeddings


def draw_photo(path, label, take=0, size=(40, 36)):
    """Colour patches that depend on `label`, with noise that depends on `take`."""
    patches = np.random.default_rng(label).integers(256, size=(4, 4, 3))
    pixels = (patches + np.random.default_rng([label, take]).normal(0, 25, patches.shape)).clip(0, 255)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR).save(path)
    return path


def draw_photos(folder, labels, takes=4):
    for label in labels:
        for take in range(takes):
            draw_photo(folder / f"c{label}" / f"{take}.png", label, take)
    return folder


def make_run(folder, seed=0, held_out=True):
    """An untrained tiny network, whose head centres its features so that similarities spread out."""
    torch.manual_seed(seed)
    encoder = Backbone("metriclab", "tiny", pretrained=False).encoder("max", 32, "crop")
    network = Embedder(encoder, Head(encoder.width, 32))
    with torch.no_grad():
        for _ in range(30):  # until the BatchNorms know their statistics
            encoder.train()(torch.nn.functional.interpolate(torch.rand(8, 3, 4, 4), 32, mode="bilinear"))
        features = encoder.eval()(
            torch.nn.functional.interpolate(torch.rand(64, 3, 4, 4), 32, mode="bilinear")
        )
        projection = network.head.projection
        projection.bias.copy_(-projection.weight @ torch.nn.functional.normalize(features).mean(0))
    folder.mkdir(parents=True)
    save_model(network, folder)
    for part, labels in {"val": range(100, 115), "test": range(200, 215)}.items() if held_out else ():
        load(folder).embed_collection(draw_photos(folder.parent / part, labels)).save(folder / f"{part}.npz")
    return folder


def clustered(classes, each, dim=32, noise=0.5, seed=0):
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(classes, dim)).repeat(each, 0) + random.normal(
        0, noise, (classes * each, dim)
    )
    labels = np.array([f"{seed}-{label}" for label in range(classes)]).repeat(each)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), labels


@pytest.fixture(scope="session")
def makers():
    """The functions above. Test files cannot import each other."""
    return type("Makers", (), {f.__name__: staticmethod(f) for f in (draw_photo, make_run, clustered)})


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("serving") / "run")


@pytest.fixture(scope="session")
def model(run):
    return load(run, "cpu")


@pytest.fixture
def photos(tmp_path):
    return draw_photos(tmp_path / "Vögel (2024), neu", range(6))


@pytest.fixture
def tagged(model):
    """Vectors as if `model` had made them, with their rows for paths."""
    return lambda vectors, labels: Embeddings(vectors, labels, np.arange(len(vectors)), model.fingerprint)
