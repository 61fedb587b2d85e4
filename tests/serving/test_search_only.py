"""metriclab-search, from its wheel, in an environment that holds only what it requires."""

import json
import os
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import numpy as np
import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from PIL import Image

from metriclab.cli.main import main
from metriclab.serving import update_index

SOURCE = Path(__file__).parents[2] / "search"


def install(package, folder, extra=""):
    """Link what `package` requires into `folder`, since a test downloads nothing."""
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            needed = distribution(requirement.name)
            for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (folder / name).exists():
                    (folder / name).symlink_to(needed.locate_file(name))
            install(needed, folder)


@pytest.fixture
def environment(tmp_path):
    def make(extra=""):
        (wheel,) = WheelBuilder(str(SOURCE)).build(directory=str(tmp_path), versions=["standard"])
        zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
        install(package := PathDistribution(next(site.glob("metriclab_search-*"))), site, extra)
        (script,) = package.entry_points
        command = f"import sys; from {script.module} import {script.attr} as main; sys.exit(main())"

        def run(*words, code=command):
            line, variables = (
                [sys.executable, "-S", "-c", code, *words],
                os.environ | {"PYTHONPATH": str(site)},
            )
            return subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, env=variables)

        return run

    return make


def test_it_searches_adds_and_removes(environment, model, photos, tagged, makers, tmp_path):
    update_index(model, photos, tmp_path / "shop.index")
    update_index(model, tagged(*makers.clustered(300, 4)), tmp_path / "large.index", exact_up_to=0)
    run, photo = environment(), photos / "c2/1.png"
    found = run("search", "shop.index", photo, "--json", "--picture", "found.png")
    assert json.loads(found.stdout)[0]["label"] == "c2", found.stderr
    assert "approximate search" in run("search", "large.index", photo).stderr
    code = """import sys; from metriclab.serving import Index
index = Index("shop.index"); index.remove(index.add([sys.argv[1]] * 3, "a", list("xyz"))[1:])
print([match.path for match in index.search(sys.argv[1], 2)[0].matches][1])"""
    assert run(photo, code=code).stdout == "x\n"
    np.savez(tmp_path / "scored.npz", embeddings=[[1, 0], [1, 0.1], [0, 1], [0.1, 1]], labels=[0, 0, 1, 1])
    assert json.loads(run("evaluate", "scored.npz", "--json").stdout)["map@r"] == 1
    Image.new("RGB", (64, 64)).save(tmp_path / "phone.heic")
    for words, advice in [
        (("search", "shop.index", "phone.heic"), "metriclab-search[heic]"),
        (("index", "shop.index", photos, "-o", "other.index"), "metriclab-search[folders]"),
        (("search", "shop.index", photo, "--precision", "bf16"), "full metriclab package"),
        (("train",), "the full package"),
    ]:
        refused = run(*words)
        assert refused.returncode == 2 and advice in refused.stderr and "Traceback" not in refused.stderr


def test_with_its_extra_it_embeds_indexes_and_evaluates(environment, run, model, photos, makers, tmp_path):
    command, unexported = environment("folders"), makers.make_run(tmp_path / "new", held_out=False)
    for words in [
        ("embed", run, photos, "-o", "photos.npz"),
        ("evaluate", run, photos),
        ("index", run, photos, "-o", "shop.index", "--precision", "int8", "--duplicates"),
        ("export", run, "-o", "shop.onnx"),
    ]:
        assert (done := command(*words)).returncode == 0, done.stderr
    assert f"metriclab export {unexported} --upgrade" in command("evaluate", unexported, photos).stderr
    assert main(["export", str(unexported), "--upgrade"]) == 0
    assert command("evaluate", unexported, photos).returncode == 0
