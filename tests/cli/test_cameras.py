"""Cameras and re-ranking, from the data's files through a run to `metriclab evaluate`."""

import csv
import json
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from metriclab import evaluate
from metriclab.cli.main import main
from metriclab.data.readers.csv import read_csv
from metriclab.data.readers.market1501 import read_market1501
from metriclab.data.readers.vectors import read_vectors
from metriclab.data.splits import split_samples
from metriclab.errors import InputError
from metriclab.reports.rankings import Rankings, task_of
from metriclab.runs.folder import RunFolder
from metriclab.runs.migrations import Format1HoldOut
from metriclab.serving.embeddings import Embeddings

QUICK = "backbone=tiny data.image_size=32 trainer.max_steps=2 batch_size=8"
QUICK += " trainer.accelerator=cpu trainer.precision=32"
RANDOM = np.random.default_rng(0)
LABELS, CAMERAS = np.arange(60) % 12 - 1, RANDOM.integers(3, size=60)
VECTORS = RANDOM.normal(size=(12, 6))[LABELS] + RANDOM.normal(size=(60, 6))


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    """A person's photos from one camera look most alike, so that the protocol changes the scores."""
    root, random = tmp_path_factory.mktemp("reid") / "Market-1501-v15.09.15", np.random.default_rng(0)
    parts = {"bounding_box_train": range(1, 16), "query": range(20, 26), "bounding_box_test": range(20, 26)}
    people = {folder: [f"{number:04}" for number in numbers] for folder, numbers in parts.items()}
    people["bounding_box_test"] += ["-1", "0000"]
    for folder, names in people.items():
        (root / folder).mkdir(parents=True)
        (root / folder / "Thumbs.db").touch()
        for person, camera, shot in product(names, (1, 2), range(2)):
            look = np.random.default_rng([int(person) + 1, camera]).integers(176, size=(4, 2, 3))
            image = Image.fromarray((look + random.integers(80, size=(4, 2, 3))).astype(np.uint8))
            image.resize((32, 64)).save(root / folder / f"{person}_c{camera}s1_00045{shot}_03.jpg")
    return root


@pytest.fixture(scope="module")
def run(market):
    words = f"train data=market1501 {QUICK} evaluator.rerank=k_reciprocal evaluator.k1=4 keep_start=false"
    assert main([*words.split(), f"data.root={market.parent}", f"run_dir={market.parent}/run"]) == 0
    return RunFolder(market.parent / "run")


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(line, code=0):
        capsys.readouterr()
        assert main(line.split()) == code
        return capsys.readouterr()

    return call


@pytest.fixture
def scores_of(call):
    return lambda line: json.loads(call(f"evaluate {line} --json").out)


def write_table(name, samples, **changes):
    columns = {"path": [samples.root / path for path in samples.paths], "label": samples.labels}
    columns |= {"Camera": samples.cameras} | changes
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def test_market_is_read_from_its_file_names(market, tmp_path):
    samples = read_market1501(market / "query")
    assert len(samples) == 4 * (15 + 6 + 7) and "4 junk" in samples.notes[0]
    assert (samples.labels[-1], samples.cameras[-1], samples.splits[-1]) == ("0025", "2", "gallery")
    assert set(samples.splits[samples.labels == "0000"]) == {"gallery"}
    copy = shutil.copytree(market, tmp_path / "copy")
    (copy / "query/holiday.jpg").touch()
    with pytest.raises(InputError, match=r"holiday\.jpg does not begin with a person and a camera"):
        read_market1501(copy)
    shutil.rmtree(copy / "query")
    with pytest.raises(InputError, match="no photos in query/"):
        read_market1501(copy)


def test_a_run_is_validated_and_tested_by_the_camera_protocol(run, scores_of):
    metrics, path = run.metrics(), run.path
    test = f"{path}/test.npz --gallery {path}/gallery.npz -k 1 5 10 --rerank k_reciprocal --k1 4"
    assert metrics["test"] == scores_of(test) != scores_of(f"{test} --ignore-cameras --extras map")
    assert {"map", "recall@5", "reranked_map"} <= metrics["baseline"].keys()
    assert metrics["val"].items() <= scores_of(f"{path}/val.npz -k 1 5 10").items()
    assert metrics["val"]["map@r"] != scores_of(f"{path}/val.npz --ignore-cameras")["map@r"]


def test_a_run_scores_market_and_a_table_of_it_as_it_did_in_training(run, market, scores_of):
    samples, tested = read_market1501(market), run.metrics()["test"]
    options = "--device cpu --rerank k_reciprocal --k1 4"
    assert scores_of(f"{run.path} {market} {options}") == pytest.approx(tested)
    labels = np.where(samples.labels == "0000", "distractor", samples.labels)
    write_table("people.csv", samples, label=labels, split=samples.splits)
    with Path("people.csv").open("a") as file:
        file.write(f"{market}/bounding_box_test/-1_c1s1_000450_03.jpg,-1,1,gallery\n")
        file.write(f"{market}/query/Thumbs.db,0020,1,query\n")
    table = f"{run.path} data=csv data.root=people.csv {options} -k 1 5 10 --skip-broken"
    assert scores_of(table) == pytest.approx(tested)
    assert scores_of(f"{table} --ignore-cameras")["recall@1"] > tested["recall@1"]


def test_embed_and_reports_keep_the_cameras(run, market, call):
    call(f"embed {run.path} {market} -o all.npz --device cpu")
    assert Embeddings.read("all.npz").cameras.tolist() == read_market1501(market).cameras.tolist()
    task = task_of(*(read_vectors(run.embeddings_file(part)) for part in ("test", "gallery")))
    assert Rankings.of(task, 1, 1e9).map_at_r.mean() == pytest.approx(run.metrics()["test"]["map@r"])
    assert "MRR" in call(f"report {run.path} --metrics mrr reranked_map").out


def test_a_split_stored_before_cameras_were_read_keeps_its_fingerprint(tmp_path):
    np.savez(tmp_path / "all.npz", embeddings=VECTORS, labels=LABELS, cameras=CAMERAS)
    samples, folder = read_vectors(tmp_path / "all.npz"), RunFolder(tmp_path)
    plain = replace(samples, cameras=None)
    folder.start({}, {}, splits := split_samples(samples))
    assert folder.splits(samples).fingerprint() == splits.fingerprint()
    folder.start({}, {}, splits := split_samples(plain))
    stored = json.loads((tmp_path / "split.json").read_text())
    del stored["cameras"]
    (tmp_path / "split.json").write_text(json.dumps(stored))
    assert folder.splits(samples).fingerprint() == splits.fingerprint()
    assert len({split_samples(each, rule=Format1HoldOut).fingerprint() for each in (samples, plain)}) == 1


def test_a_camera_column_that_leaves_nothing_to_find_is_refused_before_training(market, call):
    samples = read_market1501(market)
    write_table("people.csv", samples, Camera=["phone"] * len(samples))
    assert "data.camera_column=null" in call(f"train data=csv data.root=people.csv {QUICK}", 2).err
    assert read_csv("people.csv", camera_column=None).cameras is None


def test_cameras_given_as_groups_are_named(market, call):
    np.savez("groups.npz", embeddings=VECTORS, labels=LABELS, groups=CAMERAS)
    assert "span many labels" in call("evaluate groups.npz").err
    write_table("people.csv", read_market1501(market))
    assert "span many labels" in "".join(call("check data=csv data.root=people.csv data.group_column=camera"))


def test_files_of_vectors_take_cameras_junk_and_distractors(scores_of, call):
    np.savez("all.npz", embeddings=VECTORS, labels=LABELS, camera=CAMERAS)
    expected = evaluate(VECTORS, LABELS, cameras=CAMERAS, distractors=[0], rerank="query_expansion", qe_k=3)
    line = "all.npz --distractors 0 --rerank query_expansion --qe-k 3"
    assert scores_of(line) == scores_of(f"{line} --junk -1") == expected != scores_of(f"{line} --junk")
    heading, first, *_ = call(f"evaluate {line}").out.splitlines()
    assert heading.split() == ["score", "re-ranked"]
    assert first.split() == [
        "recall@1",
        *(f"{expected[key]:.2%}" for key in ("recall@1", "reranked_recall@1")),
    ]


def test_files_of_distances_score_as_their_vectors_do(scores_of, call):
    distances = cdist(VECTORS, VECTORS)
    ours, theirs = ({"labels": LABELS[rows], "cameras": CAMERAS[rows]} for rows in (slice(20), slice(20, 60)))
    np.savez("queries.npz", embeddings=VECTORS[:20], **ours)
    np.savez("gallery.npz", embeddings=VECTORS[20:], **theirs)
    both = ours | {f"gallery_{name}": values for name, values in theirs.items()}
    np.savez("whole.npz", distances=distances, **both)
    np.savez("corner.npz", distances=distances[:20, 20:], **both)
    np.savez("square.npz", embeddings=distances, labels=LABELS, cameras=CAMERAS)
    vectors, rerank = "queries.npz --gallery gallery.npz --metric euclidean", "--rerank k_reciprocal"
    assert scores_of("corner.npz --per-query out.csv") == scores_of(vectors)
    assert scores_of(f"whole.npz {rerank}") == scores_of(f"{vectors} {rerank}")
    assert scores_of("square.npz --metric precomputed") == evaluate(
        VECTORS, LABELS, None, None, metric="euclidean", cameras=CAMERAS
    )
    assert "one square matrix" in call(f"evaluate corner.npz {rerank}", 2).err
    assert "gallery_labels" in call("evaluate corner.npz --gallery gallery.npz", 2).err
