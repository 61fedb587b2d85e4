import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from metriclab import load
from metriclab.errors import RunError
from metriclab.models.backbone import Backbone
from metriclab.models.embedder import Embedder, Head
from metriclab.runs import onnx_export
from metriclab.runs.model import save_model
from metriclab.serving import export_onnx


def test_the_file_and_its_metadata_are_enough_to_embed(model, photos, tmp_path):
    path = tmp_path / "out/model.onnx"
    assert export_onnx(model, path) < 1e-4
    assert list(path.parent.iterdir()) == [path] and b"embedder.py" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    rule = json.loads(metadata["preprocessing"])
    assert rule == {
        "size": 32,
        "crop_fraction": 1.0,
        "resize": "crop",
        "interpolation": "bilinear",
        "revision": 2,
    }
    assert metadata["model"] == model.fingerprint and "32 x 32" in metadata["resize_rule"]
    files = sorted(photos.glob("*/0.png"))
    squares = [Image.open(file).resize((32, 32), Image.Resampling.BILINEAR, (2, 0, 38, 36)) for file in files]
    images = np.stack(squares).transpose(0, 3, 1, 2).astype(np.float32) / 255
    np.testing.assert_allclose(
        session.run(["embeddings"], {"images": images})[0], model.embed(files), atol=1e-4
    )


def saved(folder, network):
    save_model(network, folder)
    return load(folder, "cpu")


def test_a_file_that_fails_the_check_is_not_kept(tmp_path, monkeypatch):
    head, convert = saved(tmp_path, Embedder(None, Head(6, 4))), onnx_export._convert
    monkeypatch.setattr(onnx_export, "_convert", lambda _, *rest: convert(Head(6, 4).eval(), *rest))
    with pytest.raises(RunError, match="from PyTorch's"):
        export_onnx(head, tmp_path / "out/head.onnx")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(("library", "name"), [("torchvision", "resnet18"), ("timm", "test_vit")])
def test_each_kind_of_backbone_is_exported(library, name, tmp_path):
    encoder = Backbone(library, name, pretrained=False).encoder("native", 32, "squash")
    model = saved(tmp_path, Embedder(encoder, Head(encoder.width, 8)))
    assert export_onnx(model, tmp_path / "model.onnx") < 1e-4
