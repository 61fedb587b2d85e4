"""Run folders with chosen contents, written without training."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from metriclab.data.samples import Samples
from metriclab.evaluation import evaluate
from metriclab.reports.pictures import save_pictures
from metriclab.runs.folder import RunFolder, write_embeddings

USUAL_MINERS = {"contrastive": "all", "lmnn": "all", "weighted_triplet": "semi_hard"}


def scores(map_at_r):
    fractions = {"recall@1": map_at_r + 0.25, "r_precision": map_at_r + 0.1, "map@r": map_at_r}
    return fractions | {"queries": 40, "skipped": 0}


def start_run(path, seed=0, loss="contrastive", miner=None, split="a" * 16, settings=None, parts=("test",)):
    miner = miner or USUAL_MINERS.get(loss, "all")
    config = {
        "seed": seed,
        "run_dir": str(path),
        "data": {"root": "/photos/shop", "split_seed": 0},
        "backbone": {"name": "resnet18"},
        "loss": {"_target_": f"losses.{loss}", "default_miner": USUAL_MINERS.get(loss, "all"), "margin": 0.2},
        "miner": {} if miner == "none" else {"_target_": f"miners.{miner}"},
        "optimizer": {"lr": 0.001, "head_lr": 0.001},
        "trainer": {"max_steps": 100, "devices": 1},
        "evaluator": {"metric": "cosine", "ks": [1]},
        "choices": {"data": "folder", "backbone": "resnet18", "loss": loss, "miner": miner},
    }
    for name, value in (settings or {}).items():
        section, _, key = name.partition(".")
        config[section][key] = value
    sizes = {part: {"images": 40, "classes": 4} for part in ("train", "val", *parts)}
    record = {
        "fingerprint": split,
        "splits": sizes,
        "started": "2025-01-01T12:00",
        "versions": {"torch": "2"},
    }
    folder = RunFolder(Path(path))
    folder.path.mkdir(parents=True)
    folder.start(config, record)
    return folder


def scored_run(path, map_at_r, baseline=0.1, metrics=None, **described):
    folder = start_run(path, **described)
    results = {"step": 50, "val": scores(0.7), "test": scores(map_at_r), "baseline": scores(baseline)}
    folder.finish(results | {"kept": "trained"} | (metrics or {}))
    return folder


def seeded_runs(root, values, **described):
    for seed, value in enumerate(values):
        scored_run(root / f"seed={seed}", value, seed=seed, **described)


def write_sweep(root, *jobs):
    keys = ("name", "status", "reason", "overrides")
    listed = [dict(zip(keys, job, strict=True)) for job in jobs]
    root.mkdir(exist_ok=True)
    (root / "sweep.json").write_text(json.dumps({"format": 1, "jobs": listed}))


def photos(root, labels, groups=None, noise=0.6, seed=0):
    """Samples whose red is 4 × their row, and embeddings that scatter around a centre for each label."""
    root.mkdir(parents=True, exist_ok=True)
    paths = np.array([f"{row}.png" for row in range(len(labels))])
    for row, path in enumerate(paths):
        Image.new("RGB", (200, 100), (4 * row, 0, 0)).save(root / path)
    codes = np.unique(labels, return_inverse=True)[1]
    embeddings = np.eye(8)[codes % 8] + noise * np.random.default_rng(seed).normal(size=(len(labels), 8))
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    samples = Samples(paths, np.array(labels), root, groups=None if groups is None else np.array(groups))
    return samples, embeddings.astype(np.float32)


def whole_run(path, samples, embeddings, gallery=None, gallery_embeddings=None, **described):
    folder = start_run(path, **described, parts=("test", "gallery") if gallery else ("test",))
    save_pictures(folder, samples, embeddings, gallery, gallery_embeddings)
    write_embeddings(folder.embeddings_file("test"), embeddings, samples)
    if gallery:
        write_embeddings(folder.embeddings_file("gallery"), gallery_embeddings, gallery)
    folder.curves_file.write_text(
        "step,val/recall@1,val/map@r,train/loss,train/lr\n0,.3,.1,,\n50,.6,.4,1,.01\n"
    )
    searched, apart = gallery and gallery.labels, {"groups": samples.groups, "cameras": samples.cameras}
    test = evaluate(embeddings, samples.labels, gallery_embeddings, searched, **apart, bootstrap=20)
    baseline = {key: value / 2 for key, value in test.items() if isinstance(value, float)}
    folder.finish({"step": 50, "val": scores(0.4), "test": test, "baseline": baseline, "kept": "trained"})
    return folder
