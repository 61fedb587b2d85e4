"""format-1.index.gz was written once, by the first version. It must open for ever: never write it again."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from metriclab.errors import InputError
from metriclab.serving import Index, update_index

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
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        Index(altered(first, {"format": 99}))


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


def test_the_first_format_is_updated_without_embedding_again(first, makers, tmp_path):
    model = Index(first, "cpu").model
    makers.draw_photo(tmp_path / "photos/new/0.png", 0)
    assert update_index(model, tmp_path / "photos", first).embedded == 1
    assert update_index(model, tmp_path / "photos", first).unchanged == 1
    assert Index(first, "cpu").search(RED)[0].matches[0].label == "new"


def spans(path):
    """Where each array's bytes lie in the file."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    del header["__metadata__"]
    return {name: [start + at for at in each["data_offsets"]] for name, each in header.items()}


def zeroed(path, at, count=8):
    content = bytearray(path.read_bytes())
    content[at : at + count] = bytes(count)
    (copy := path.with_name("hurt.index")).write_bytes(content)
    return copy


def test_zeroed_bytes_anywhere_are_refused_by_name(model, photos, tmp_path):
    update_index(model, photos, path := tmp_path / "shop.index")
    places = [100, *(max(stop - 8, start) for start, stop in spans(path).values() if stop - start >= 8)]
    for at in (at for at in places if any(path.read_bytes()[at : at + 8])):
        with pytest.raises(InputError, match=r"hurt\.index is .*damaged"):
            Index(zeroed(path, at))
    assert update_index(model, photos, tmp_path / "hurt.index", rebuild=True).added == 24
    path.write_bytes(
        path.read_bytes().replace(b'labels\\": {\\"val\\": [\\"c1', b'labels\\": {\\"val\\": [\\"c2')
    )
    with pytest.raises(InputError, match="'header' does not match"):
        Index(path)


def test_a_large_index_is_verified_where_it_is_used(model, tagged, makers, tmp_path, monkeypatch):
    monkeypatch.setattr("metriclab.serving.index_file._SMALL", 0)
    vectors, labels = makers.clustered(400, 20, noise=0.1)
    update_index(model, tagged(vectors, labels), path := tmp_path / "big.index", exact_up_to=0)
    last = tagged(load_file(path)["vectors"][-2:], ["", ""])
    for name in ("vectors", "entries.text", "entries.starts", "model.safetensors"):
        hurt = zeroed(path, spans(path)[name][1] - 8)
        assert len(Index(hurt)) == 8000
        for queries in (last, tagged(last.vectors[1:], [""])):
            with pytest.raises(InputError, match=f"hurt.index is damaged: '{name}'"):
                Index(hurt, "cpu").search(queries)
        with pytest.raises(InputError, match="damaged"):
            update_index(model, last, hurt, prune=True)
