"""A run with the user's own parts is served when the user's code is gone."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.data import TensorDataset

import metriclab
from metriclab.cli.main import main
from metriclab.errors import InputError
from metriclab.serving import Index

QUICK = {"trainer.max_steps": 4, "trainer.accelerator": "cpu", "trainer.precision": 32, "batch_size": 16}
GLYPHS = QUICK | {"data.classes": 30, "data.per_class": 6}
MINE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""


class LowRank(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(rows, 2) / 9), nn.Parameter(torch.randn(2, columns) / 9)

    def forward(self, weight):
        return weight + self.up @ self.down


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else inputs * 1.01)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def command(*words):
    return main(list(map(str, words)))


def test_every_command_works_when_the_code_is_gone(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "conf/backbone").mkdir(parents=True)
    (tmp_path / "conf/backbone/mine.yaml").write_text("_target_: gone_net.Net\n")
    (tmp_path / "conf/gone_net.py").write_text(MINE)
    settings = [f"{key}={value}" for key, value in GLYPHS.items()]
    assert command("train", "backbone=mine", "run_dir=run", *settings, "--config-dir", "conf") == 0
    (tmp_path / "conf").rename("elsewhere")
    del sys.modules["gone_net"]

    assert command("embed", "run", photos, "-o", "photos.npz") == 0
    assert command("evaluate", "run", photos) == 0
    assert command("report", "run") == 0
    assert command("index", "run", photos, "-o", "shop.index") == 0
    assert "cosine" not in capsys.readouterr().err
    graph = tmp_path / "run/graph.onnx"
    graph.write_bytes(graph.read_bytes()[:-1] + b"?")
    assert command("embed", "run", photos, "-o", "photos.npz") == 2
    assert "graph.onnx is damaged" in capsys.readouterr().err

    assert command("search", "shop.index", photos / "c2/1.png", "--json") == 0
    assert json.loads(capsys.readouterr().out)[0]["matches"][0]["path"] == str(photos / "c2/1.png")
    assert command("export", "shop.index", "-o", "shop.onnx") == 0
    metadata = onnxruntime.InferenceSession("shop.onnx").get_modelmeta().custom_metadata_map
    assert metadata["model"] == np.load("photos.npz")["model"]
    with pytest.raises(InputError, match="parts of your own"):
        metriclab.load("shop.index", precision="bf16")


def test_a_low_rank_transformer_is_served_as_it_was_scored(makers, tmp_path):
    torch.manual_seed(0)
    body = timm.create_model("test_vit", img_size=32, num_classes=0).requires_grad_(False)
    for block in body.blocks:
        parametrize.register_parametrization(block.attn.qkv, "weight", LowRank(*block.attn.qkv.weight.shape))
    for label, take in np.ndindex(30, 4):
        makers.draw_photo(tmp_path / f"photos/{label}/{take}.png", label, take)
    overrides = QUICK | {"data.image_size": 32}
    run = metriclab.train(tmp_path / "photos", backbone=body, run_dir=tmp_path / "run", overrides=overrides)
    scored = np.load(run.path / "test.npz")
    served = metriclab.load(run.path).embed([tmp_path / "photos" / path for path in scored["paths"]])
    np.testing.assert_allclose(served, scored["embeddings"], atol=1e-3)


def test_an_own_head_is_served_by_cosine_and_says_so(vectors, tmp_path, capsys):
    torch.manual_seed(0)
    file, head = vectors[1].partition("=")[2], nn.Linear(24, 8)
    overrides = QUICK | {"trainer.max_steps": 100}
    run = metriclab.train(
        file, head=head, distance=torch.cdist, run_dir=tmp_path / "run", overrides=overrides
    )
    inputs = np.load(file)["embeddings"].astype(np.float32)
    assert run.metrics()["kept"] == "trained"
    expected = unit(head(torch.tensor(inputs)).detach().numpy())
    np.testing.assert_allclose(metriclab.load(run.path).embed(inputs), expected, atol=1e-5)
    assert command("index", run.path, file, "-o", tmp_path / "a.index") == 0
    assert "served by cosine" in capsys.readouterr().err
    assert abs(Index(tmp_path / "a.index").threshold().similarity) <= 1


def test_a_model_of_a_torch_data_set_takes_its_arrays_and_no_photos(photos, tmp_path):
    torch.manual_seed(0)
    labels = torch.arange(30).repeat(6)
    tokens = torch.stack([labels, torch.randint(30, labels.shape)] * 3, 1).view(-1, 2, 3)
    body = nn.Sequential(nn.Embedding(30, 4), nn.Flatten())
    data = TensorDataset(tokens, labels)
    run = metriclab.train(data, backbone=body, head="none", run_dir=tmp_path / "run", overrides=QUICK)
    model, expected = metriclab.load(run.path), unit(body(tokens).detach().numpy())
    for given in (tokens, tokens.numpy().reshape(-1, 6).astype(float)):
        np.testing.assert_allclose(model.embed(given), expected, atol=1e-5)
    assert model.embed(tokens[0]).shape == (1, 24)
    for wrong in (photos / "c0/0.png", tokens[:, 0]):
        with pytest.raises(InputError, match=r"int64 arrays of shape \(2, 3\)"):
            model.embed(wrong)
    with pytest.raises(InputError, match="not int64"):
        model.embed(tokens + 0.5)


def test_a_network_that_cannot_be_exported_says_so_first_and_is_still_scored(vectors, tmp_path, capsys):
    torch.manual_seed(0)
    file, overrides = vectors[1].partition("=")[2], QUICK | {"trainer.max_steps": 100}
    run = metriclab.train(file, head=Branching(24, 8), run_dir=tmp_path / "run", overrides=overrides)
    said = capsys.readouterr()
    assert "cannot be exported" in said.err and "def forward" not in said.err + said.out
    assert run.metrics()["test"]["map@r"] > 0
    assert command("embed", run.path, file, "-o", tmp_path / "out.npz") == 2
    assert "cannot be exported" in capsys.readouterr().err
