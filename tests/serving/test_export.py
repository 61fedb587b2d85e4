import json

import numpy as np
import pytest
from PIL import Image

from metriclab.errors import InputError, RunError
from metriclab.models.backbone import Backbone
from metriclab.models.embedder import Embedder, Head
from metriclab.serving import Model, export, export_onnx

onnxruntime = pytest.importorskip("onnxruntime")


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


def test_a_file_that_fails_the_check_is_not_kept(tmp_path, monkeypatch):
    head, path, convert = Model(Embedder(None, Head(6, 4))), tmp_path / "head.onnx", export._convert
    export_onnx(head, path)
    before = path.read_bytes()
    monkeypatch.setattr(
        export, "_convert", lambda _, *rest: convert(Embedder(None, Head(6, 4)).eval(), *rest)
    )
    with pytest.raises(RunError, match="from PyTorch's"):
        export_onnx(head, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_the_extra_is_named_when_it_is_missing(model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install onnx"):
        export_onnx(model, tmp_path / "model.onnx")


def test_a_torchvision_model_is_exported_in_evaluation_mode(tmp_path, monkeypatch):
    encoder = Backbone("torchvision", "resnet18", pretrained=False).encoder("native", 32, "crop")
    modes = []
    monkeypatch.setattr(export, "_convert", lambda network, *rest: rest[-1].touch())
    monkeypatch.setattr(
        export, "_distance", lambda net, *_: modes.extend(m.training for m in net.modules()) or 0
    )
    export_onnx(Model(Embedder(encoder, Head(encoder.width, None))), tmp_path / "model.onnx")
    assert modes and not any(modes)


def test_a_transformer_is_exported_with_its_shortened_last_block(tmp_path):
    encoder = Backbone("timm", "test_vit", pretrained=False).encoder("native", 32, "squash")
    assert encoder.network.cut is not None
    assert export_onnx(Model(Embedder(encoder, Head(encoder.width, 8))), tmp_path / "model.onnx") < 1e-4
