"""format-1.index.gz was written once, by the first version. It must open for ever: never write it again."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from metriclab.cli.main import main
from metriclab.errors import InputError
from metriclab.runs.archive import Archive, write_archive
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
        {"header": {"root": None}},
        {"header": {"held_out_labels": {"train": []}}},
        {"vectors": np.zeros((6, 4), np.float64)},
        {"vectors": np.zeros((6, 5), np.float32)},
        {"vectors": np.full((6, 4), np.nan, np.float32)},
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
    places = [
        100,
        spans(path)["appended"][0],
        *(stop - 8 for start, stop in spans(path).values() if stop - start >= 8),
    ]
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
    monkeypatch.setattr("metriclab.runs.archive._SMALL", 0)
    vectors, labels = makers.clustered(400, 20, noise=0.1)
    update_index(model, tagged(vectors, labels), path := tmp_path / "big.index", exact_up_to=0)
    everything = tagged(vectors[::7], labels[::7])
    for name in ("cells.lists", "entries.text", "entries.starts", "float32.weights"):
        start, stop = spans(path)[name]
        hurt = zeroed(path, stop - 64, 64) if name != "float32.weights" else zeroed(path, start)
        assert len(Index(hurt)) == 8000
        with pytest.raises(InputError, match=f"hurt.index is damaged: '{name}'"):
            Index(hurt, "cpu").search(RED if "weights" in name else everything, 20)
        with pytest.raises(InputError, match="damaged"):
            update_index(model, everything, hurt, prune=True)


def forged(path, change):
    """A copy with other arrays, whose checksums are right."""
    archive = Archive(path, "metriclab.index", 2)
    arrays = {
        name: array for name, array in load_file(path).items() if not name.startswith(("checksums", "app"))
    }
    write_archive(
        copy := path.with_name("forged.index"), "metriclab.index", archive.header, arrays | change(arrays)
    )
    return copy


def test_faiss_is_given_only_plain_lists_of_the_right_sizes(model, tagged, makers, tmp_path):
    update_index(model, tagged(*makers.clustered(300, 4)), path := tmp_path / "big.index", exact_up_to=0)
    assert len(Index(forged(path, lambda arrays: {}))) == 1200
    for change in [
        lambda arrays: {
            "cells.lists": np.concatenate([np.frombuffer(b"ilod", np.uint8), arrays["cells.lists"][4:]])
        },
        lambda arrays: {"cells.lists": arrays["cells.lists"][:-8]},
        lambda arrays: {"cells.starts": arrays["cells.starts"] * 2},
        lambda arrays: {"cells.centres": arrays["cells.centres"][1:]},
    ]:
        with pytest.raises(InputError, match="damaged"):
            Index(forged(path, change))


def test_a_graph_reads_no_file(model, photos, tmp_path, monkeypatch):
    update_index(model, photos, path := tmp_path / "shop.index")
    monkeypatch.chdir(tmp_path)
    load_file(path)["float32.weights"].tofile("other.weights")

    def redirected(arrays):
        graph = arrays["float32.onnx"].tobytes().replace(b"graph.weights", b"other.weights")
        return {"float32.onnx": np.frombuffer(graph, np.uint8)}

    with pytest.raises(InputError, match="cannot load the model's graph"):
        Index(forged(path, redirected), "cpu").search(RED)


def test_one_command_upgrades_the_first_format(first):
    before = Index(first, "cpu").search(RED)[0]
    assert main(["index", str(first), "--upgrade"]) == 0
    index = Index(first, "cpu")
    assert index.search(RED)[0].matches == before.matches and index.model.fingerprint == "523e702b7a768f36"
    assert "float32.onnx" in load_file(first) and index.model.network.head.dim == 4


def test_the_first_format_takes_photos_and_gives_them_up(first):
    index = Index(first, "cpu")
    index.remove(index.search(RED)[0].matches[0].path)
    index.add(RED, "new")
    assert len(Index(first)) == 6 and Index(first).search(RED)[0].label == "new"
