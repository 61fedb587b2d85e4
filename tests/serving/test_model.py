import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from metriclab import load
from metriclab.errors import InputError
from metriclab.models.embedder import Embedder, Head
from metriclab.runs.model import save_model
from metriclab.serving import Embeddings, Index, update_index


def test_every_form_of_a_photo_gives_the_same(model, photos):
    path = photos / "c0/0.png"
    pixels, expected = np.array(Image.open(path)), model.embed([path])
    assert expected.shape == (1, 32) and expected.dtype == np.float32
    assert np.linalg.norm(expected) == pytest.approx(1)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    with_alpha = np.dstack([pixels, np.full_like(pixels[..., 0], 255)])
    forms = [
        path,
        str(path),
        Image.open(path),
        pixels,
        pixels / 255,
        pixels.astype(np.uint16) * 257,
        with_alpha,
        path.read_bytes(),
        bytearray(path.read_bytes()),
    ]
    forms += [pixels.astype(int), tensor, (tensor / 255).requires_grad_(), (tensor / 255).half()]
    for form in [*forms, pixels[None], tensor[None], np.array([str(path)]), iter([path])]:
        np.testing.assert_array_equal(model.embed(form), expected)
    np.testing.assert_allclose(model.embed(forms), expected.repeat(len(forms), 0), atol=1e-5)
    grey = Image.open(path).convert("L")
    np.testing.assert_array_equal(model.embed(np.array(grey)), model.embed(grey))
    assert model.embed([]).shape == (0, 32)


def test_a_rotated_photo_is_turned_upright(model, photos, tmp_path):
    image, exif = Image.open(photos / "c0/0.png"), Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    for form in (tmp_path / "turned.png", Image.open(tmp_path / "turned.png")):
        np.testing.assert_array_equal(model.embed(form), model.embed(image))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.full((8, 8, 3), -1.5), "0..1"),
        (np.full((8, 8, 3), 200.0), "0..1"),
        (np.full((8, 8, 3), np.nan), "0..1"),
        (np.full((8, 8, 3), 300), "0..255"),
        (np.zeros((2, 8, 8, 7), np.uint8), "shape of image 0"),
        (np.zeros((0, 8, 3), np.uint8), "shape"),
        ([None], "NoneType"),
        (5, "int"),
        ("", "empty"),
        ("nowhere.jpg", "nowhere.jpg: missing"),
    ],
)
def test_what_is_no_photo_is_refused(model, given, message):
    with pytest.raises(InputError, match=message):
        model.embed(given)


def test_broken_photos_are_all_named_or_skipped(model, photos):
    whole = model.embed_collection(photos)
    for name in ("c0/1.png", "c5/3.png"):
        (photos / name).write_bytes((photos / name).read_bytes()[:200])
    with pytest.raises(InputError, match=r"(?s)2 images.*c0/1.png.*c5/3.png"):
        model.embed_collection(photos)
    rest = model.embed_collection(photos, skip_broken=True)
    assert len(rest.skipped) == 2 and list(rest.paths) == list(np.delete(whole.paths, [1, 23]))
    np.testing.assert_allclose(rest.vectors, np.delete(whole.vectors, [1, 23], 0), atol=1e-5)


def test_a_csv_gives_boxes_groups_and_labels_as_typed(model, photos, tmp_path):
    (photos / "list.csv").write_text(
        "path,label,group,x0,y0,x1,y1\nc0/0.png,007,a,,,,\nc1/0.png,,row 1,4,4,30,20\n"
    )
    model.embed_collection(photos / "list.csv").save(tmp_path / "new/out.npz")
    found = Embeddings.read(tmp_path / "new/out.npz")
    assert (list(found.labels), list(found.groups), found.model) == (
        ["007", ""],
        ["a", "row 1"],
        model.fingerprint,
    )
    expected = model.embed([photos / "c0/0.png", Image.open(photos / "c1/0.png").crop((4, 4, 30, 20))])
    np.testing.assert_array_equal(found.vectors, expected)


def test_two_files_are_enough_and_nothing_of_training_is_imported(run, model, photos, tmp_path):
    (moved := tmp_path / "moved").mkdir()
    for name in ("model.json", "model.safetensors"):
        shutil.copy(run / name, moved)
    (moved / "config.yaml").write_text("!!python/object/apply:sys.exit [3]")
    code = (
        "import sys, metriclab; assert 'torch' not in sys.modules;"
        "print(metriclab.load(sys.argv[1], 'cpu').embed(sys.argv[2]).tolist());"
        "assert not {'pytorch_lightning', 'hydra', 'faiss', 'numba', 'pandas'} & set(sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", code, moved, photos / "c0/0.png"])
    np.testing.assert_allclose(json.loads(out), model.embed(photos / "c0/0.png"), atol=1e-5)


def test_the_graph_is_made_once_and_agrees_with_pytorch(run, model, photos, tmp_path, monkeypatch, capsys):
    expected, copy = model.embed(photos), shutil.copytree(run, tmp_path / "copy")
    (copy / "graph.float32").write_bytes((copy / "graph.float32").read_bytes()[:-9])
    capsys.readouterr()
    with monkeypatch.context() as patch:  # a folder that cannot be written to
        real = Path.open

        def read_only(path, mode="r", *rest, **options):
            if path.parent == copy and "r" not in mode:
                raise PermissionError(13, "Permission denied")
            return real(path, mode, *rest, **options)

        patch.setattr(Path, "open", read_only)
        for exports in (1, 0):
            np.testing.assert_allclose(load(copy, "cpu").embed(photos), expected, atol=1e-6)
            assert capsys.readouterr().err.count("Exporting") == exports
    pixels = np.stack([model.preprocessing(Image.open(path)) for path in sorted(photos.glob("*/*"))])
    np.testing.assert_allclose(
        model.network(torch.tensor(pixels).permute(0, 3, 1, 2)).detach(), expected, atol=1e-4
    )
    assert 0.9 < np.vecdot(load(run, "cpu", "bf16").embed(photos), expected).min() < 1


def test_a_network_that_cannot_be_exported_runs_in_pytorch(makers, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx.export", lambda *args, **options: 1 / 0)
    update_index(load(makers.make_run(tmp_path / "run", held_out=False)), photos, tmp_path / "index")
    assert Index(tmp_path / "index").search(photos / "c2/1.png")[0].nearest == "c2"


def test_the_fingerprint_follows_weights_and_preprocessing(run, model, makers, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    assert load(copy).fingerprint == model.fingerprint
    (copy / "model.json").write_text((copy / "model.json").read_text().replace('"crop"', '"squash"'))
    other = makers.make_run(tmp_path / "other", seed=1, held_out=False)
    assert len({model.fingerprint, load(copy).fingerprint, load(other).fingerprint}) == 3


@pytest.mark.parametrize("dim", [None, 4])
def test_a_head_takes_vectors(dim, photos, tmp_path):
    save_model(Embedder(None, Head(6, dim)), tmp_path)
    head, vectors = load(tmp_path, "cpu"), np.random.default_rng(0).normal(size=(9, 6))
    assert head.embed(vectors).shape == (9, dim or 6)
    np.savez(tmp_path / "in.npz", embeddings=vectors, labels=np.arange(9) // 3)
    update_index(head, tmp_path / "in.npz", tmp_path / "index")
    for queries in (vectors, tmp_path / "in.npz"):
        assert [result.label for result in Index(tmp_path / "index").search(queries)] == list("000111222")
    for wrong in (photos, [str(photos / "c0/0.png")], vectors[:, :5]):
        with pytest.raises(InputError, match="rows of 6 numbers"):
            head.embed(wrong)


def test_wrong_arguments_of_load(run, tmp_path):
    for arguments, message in [
        ([tmp_path / "none"], "no run folder"),
        ([tmp_path], "is not a run"),
        ([run / "model.safetensors"], "only a part of a run"),
        ([run, "cuda:99"], "no device"),
        ([run, "graphics"], "no device"),
        ([run, "cpu", "bf61"], "precision"),
    ]:
        with pytest.raises(InputError, match=message):
            load(*arguments)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_index_from_the_gpu_serves_on_the_cpu(run, model, photos, tmp_path):
    on_gpu = load(run)
    assert on_gpu.device == "cuda" and on_gpu.fingerprint == model.fingerprint
    assert np.vecdot(on_gpu.embed(photos), model.embed(photos)).min() > 0.99
    update_index(on_gpu, photos, tmp_path / "index")
    assert update_index(model, photos, tmp_path / "index").embedded == 0
    (result,) = Index(tmp_path / "index", "cpu").search(photos / "c2/1.png")
    assert result.matches[0].path == str(photos / "c2/1.png")
