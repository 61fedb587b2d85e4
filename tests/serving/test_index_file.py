"""format-1.index.gz was written once, by the first version. It must open for ever: never write it again."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from metriclab.errors import InputError
from metriclab.serving import Index

RED = np.full((8, 8, 3), (250, 10, 10), np.uint8)


@pytest.fixture
def first(tmp_path):
    path = tmp_path / "first.index"
    path.write_bytes(gzip.decompress(Path(__file__).with_name("format-1.index.gz").read_bytes()))
    return path


def test_the_first_format_opens_and_gives_what_it_gave(first):
    index = Index(first, "cpu")
    (result,) = index.search(RED, 2)
    assert result.label == "rød" and [Path(match.path).name for match in result.matches] == ["0.png", "1.png"]
    assert [match.similarity for match in result.matches] == pytest.approx([0.99981, 0.99344], abs=1e-4)
    assert index.threshold().similarity == pytest.approx(0.98554, abs=1e-4)
    assert index.model.fingerprint == "523e702b7a768f36"  # which files from `metriclab embed` carry


def altered(first, header=(), **arrays):
    with safe_open(first, "np") as file:
        stored = json.loads(file.metadata()["metriclab.index"])
    save_file(
        load_file(first) | arrays,
        first.with_name("index"),
        {"metriclab.index": json.dumps(stored | dict(header))},
    )
    return first.with_name("index")


def test_a_newer_format_is_refused(first):
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        Index(altered(first, {"format": 2}))


@pytest.mark.parametrize(
    "change",
    [
        {"header": {"probes": 0}},
        {"header": {"root": None}},
        {"header": {"held_out_labels": {"train": []}}},
        {"vectors": np.zeros((6, 4), np.float64)},
        {"vectors": np.zeros((6, 5), np.float32)},
        {"vectors": np.full((6, 4), np.nan, np.float32)},
        {"cells.starts": np.array([0, 10**9])},
        {"entries.text": np.zeros(9, np.uint8)},
        {"model.safetensors": np.zeros(9, np.uint8)},
        {"model.json": np.frombuffer(b'{"format": 1, "_target_": "os.abort"}', np.uint8)},
    ],
)
def test_damage_is_reported(first, change):
    with pytest.raises(InputError, match=r"damaged|not numbers"):
        Index(altered(first, **change), "cpu").search(RED)


@pytest.mark.parametrize("length", [0, 7, 300, -1])
def test_a_cut_file_is_reported(first, length):
    first.write_bytes(first.read_bytes()[:length])
    with pytest.raises(InputError, match="damaged"):
        Index(first)
