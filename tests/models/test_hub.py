import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file

from metriclab.errors import InputError
from metriclab.models.backbone import Backbone
from metriclab.models.embedder import Embedder, Head
from metriclab.runs.model import load_model, save_model


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A network that is both in a folder and in a stand-in for the hub."""
    source, folder = timm.create_model("test_vit", depth=2, num_classes=0).eval(), tmp_path / "my model"
    folder.mkdir()
    save_file(source.state_dict(), folder / "model.safetensors")
    inputs = {"input_size": [3, 160, 160], "fixed_input_size": True, "mean": [0.1, 0.2, 0.3]}
    config = {
        "architecture": "test_vit",
        "num_classes": 0,
        "model_args": {"depth": 2},
        "pretrained_cfg": inputs,
    }
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(
        timm.models._hub, "hf_hub_download", lambda repo_id, filename, **__: str(folder / filename)
    )
    return source, folder


@pytest.mark.parametrize("name", ["hf-hub:someone/model", "local-dir:{}"])
def test_a_published_model_loads_and_then_needs_its_source_no_more(published, name, tmp_path):
    source, folder = published
    backbone, images = Backbone("timm", name.format(folder)), torch.rand(2, 3, 160, 160)
    encoder = backbone.encoder("native", 160, "squash")
    assert encoder.spec.mean == (0.1, 0.2, 0.3)
    torch.testing.assert_close(encoder(images), source(encoder.normalised(images)), atol=1e-4, rtol=0)
    assert backbone.encoder("native", 64, "squash").width == 64
    save_model(Embedder(encoder, Head(64, None)), tmp_path)
    shutil.rmtree(folder)
    torch.testing.assert_close(load_model(tmp_path).encoder(images), encoder(images))
    with pytest.raises(InputError, match=r"Could not fetch the config.json"):
        Backbone("timm", name.format(folder))


@pytest.mark.parametrize("name", ["local-dir:{}", 'test_vit {{"checkpoint_path": "w.pth"}}'])
def test_a_stored_model_cannot_point_timm_elsewhere(published, name, tmp_path):
    encoder = Backbone("timm", "test_vit", pretrained=False).encoder("native", 32, "squash")
    save_model(Embedder(encoder, Head(64, None)), tmp_path)
    stored = json.loads((tmp_path / "model.json").read_text())
    stored["encoder"]["name"] = name.format(published[1])
    (tmp_path / "model.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"Unknown timm model|may only shape"):
        load_model(tmp_path)
