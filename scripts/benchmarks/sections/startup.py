"""New processes that do no work, or one search, and the size of an install for search alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytorch_metric_learning

from metriclab.serving import load, update_index

from ..harness import Bench, command
from ..inputs import DINO, photos, saved_model
from .search import catalogue, gallery


def run(bench: Bench) -> None:
    imports = f"from {pytorch_metric_learning.__name__} import losses, miners"
    peer = {"PML, importing its losses and miners": command("-c", imports)}
    bench.compare("`metriclab --help`", command("-m", "metriclab", "--help"), peer, None, limit=2)
    ours = command("-c", "from metriclab import losses, mining")
    bench.compare("Importing the losses and miners", ours, peer, None, turns=2, limit=10)

    model, path = (
        load(saved_model(bench, DINO, 28 if bench.quick else 224)[0], "cpu"),
        bench.scratch / "index",
    )
    (photo,), peer = (
        photos(bench, 1).glob("*/*"),
        {"`import torch, timm`": command("-c", "import torch, timm")},
    )
    for count in [2_000] if bench.quick else [1_000, 1_000_000]:
        update_index(model, gallery(model, *catalogue(count, model.dim)), path, rebuild=True)
        ours = command("-m", "metriclab", "search", path, photo, "--json", read=json.loads)
        bench.compare(f"`metriclab search`, DINOv2-small, {count:,} photos", ours, peer, None, limit=10)
    if not bench.quick:
        bench.notes.append(installed_size(bench.scratch / "site"))


def installed_size(folder: Path) -> str:
    source = Path(__file__).parents[3] / "search"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, source], check=True)
    sizes = {file: file.stat().st_size / 1e6 for file in folder.rglob("*") if file.is_file()}
    code = sum(size for file, size in sizes.items() if file.suffix == ".pyc")
    rest = sum(sizes.values()) - code
    return f"metriclab-search installs as {rest:.0f} MB, to which pip adds {code:.0f} MB of bytecode."
