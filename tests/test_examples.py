"""The scripts in examples/ run as they stand, with random weights in place of downloaded ones."""

import ast
import re
import runpy
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for label, look in enumerate(random.integers(128, size=(30, 4, 4, 3))):
        (folder / str(label)).mkdir()
        for shot in range(4):
            pixels = (look + random.integers(128, size=look.shape)).astype(np.uint8)
            Image.fromarray(pixels).resize((32, 32)).save(folder / f"{label}/{shot}.png")
    return folder


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_an_example_trains_and_scores(script, photos, tmp_path, monkeypatch, capsys):
    def untrained(name, *args, create=timm.create_model, **options):
        small = {"depth": 4} if name.startswith("vit") else {}
        return create(name, **options | small | {"pretrained": False})

    monkeypatch.setattr(timm, "create_model", untrained)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what seed_everything sets is undone
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    monkeypatch.setattr("sys.argv", [str(script), str(photos), "2"])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(r"Test MAP@R: [01]\.\d+ before, [01]\.\d+ after", capsys.readouterr().out)


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_an_example_needs_only_public_names(script):
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("metriclab"):
            assert {name.name for name in node.names} <= set(import_module(node.module).__all__)
        if isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not node.attr.startswith("_")
