"""What a web service needs from an index."""

import io
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from tempfile import SpooledTemporaryFile

import numpy as np
import pytest

from metriclab.errors import InputError
from metriclab.serving import Index, update_index


@pytest.fixture
def path(model, photos, tmp_path):
    update_index(model, photos, tmp_path / "shop.index")
    return tmp_path / "shop.index"


@pytest.fixture(params=[10**6, 0], ids=["exact", "approximate"])
def large(request, model, tagged, makers, tmp_path):
    vectors, labels = makers.clustered(300, 10)
    update_index(model, tagged(vectors, labels), tmp_path / "large.index", exact_up_to=request.param)
    return tmp_path / "large.index", vectors


def held(path):
    return {m.path: m.label for m in Index(path, "cpu").search(np.eye(32)[0], 10**6)[0].matches}


def test_queries_are_bytes_files_or_vectors(model, photos, path):
    index, photo = Index(path, "cpu"), photos / "c2/1.png"
    content, vector = photo.read_bytes(), model.embed(photo)[0]
    with photo.open("rb") as file, SpooledTemporaryFile() as upload:
        upload.write(content)
        forms = [content, [content], file, [file], upload, io.BytesIO(content), memoryview(content)]
        for form in [*forms, vector, [vector], vector[None], vector.tolist(), vector.astype(np.float16)]:
            (result,) = index.search(form)
            assert result.matches[0].path == str(photo)
    for wrong, message in [
        (vector[:9], "9 numbers"),
        (3 * vector[None], "length 1"),
        (vector * np.nan, "length 1"),
        (b"no photo", "image 0"),
        (file, "binary mode"),
        (io.StringIO("text"), "binary mode"),
    ]:
        with pytest.raises(InputError, match=message):
            index.search(wrong)
    assert len(index.search(np.random.default_rng(0).random((32, 32)))) == 1  # a grey photo


def test_later_updates_respect_what_was_added_and_removed(model, photos, path, makers, tmp_path, monkeypatch):
    index, outside = Index(path, "cpu"), makers.draw_photo(tmp_path / "outside.png", 50)
    inside = makers.draw_photo(photos / "c0/late.png", 51)
    (upload,) = index.add(makers.draw_photo(tmp_path / "upload.png", 52).read_bytes(), "upload")
    assert index.add([outside, inside], ["007", 7]) == [str(outside), str(inside)]
    assert index.add(model.embed(outside), "twin", paths="stock/1") == ["stock/1"]
    monkeypatch.chdir(photos.parent)
    index.remove([photos / "c1/0.png", f"{photos.name}/c1/1.png", "c1/2.png"])
    expected = {str(photo): photo.parent.name for photo in photos.glob("*/*") if photo.parent.name != "c1"}
    expected |= {upload: "upload", str(outside): "007", str(inside): "7", "stock/1": "twin"}
    expected |= {str(photos / "c1/3.png"): "c1"}
    assert held(path) == expected and index.search(tmp_path / "upload.png")[0].label == "upload"
    assert [len(same) for same in index.duplicates(0.9999)] == [2]

    (table := tmp_path / "list.csv").write_text(
        "path,label\n" + "".join(f'"{p.relative_to(tmp_path)}",{p.parent.name}\n' for p in photos.glob("*/*"))
    )
    for source in (photos, photos, table, photos):
        update_index(model, source, path)
        assert held(path) == expected
    index.add(photos / "c1/0.png", "back")
    index.remove(upload)
    update_index(model, photos, path)
    assert held(path).keys() ^ expected.keys() == {upload, str(photos / "c1/0.png")}


def test_a_wrong_change_changes_nothing(photos, path):
    index, before, photo = Index(path, "cpu"), path.read_bytes(), photos / "c0/0.png"
    for change, message in [
        (lambda: index.remove([photo, "nothing.png"]), "no photo nothing.png"),
        (lambda: index.remove(list(photos.glob("*/*"))), "empty"),
        (lambda: index.add([photo, photo], ["a"]), "1 labels"),
        (lambda: index.add([photo, b"no photo"], "a"), "image 1"),
        (lambda: index.add(photo, [None]), "text or whole numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            change()
    assert index.add([]) == [] and path.read_bytes() == before


def test_small_changes_are_appended_and_survive_a_kill(large, makers):
    path, vectors = large
    index, before, new = Index(path, "cpu"), path.stat(), makers.clustered(10, 1, seed=9)[0]
    index.add(new, "new", [f"new {row}" for row in range(10)])
    index.remove([*map(str, range(30)), "new 0"])
    assert path.stat().st_ino == before.st_ino and path.stat().st_size < before.st_size + 4000
    whole = path.read_bytes()
    path.write_bytes(whole + b"half a record")
    Index(path, "cpu").add(vectors[40], "again", "35")
    (index := Index(path, "cpu")).remove("new 1")
    assert len(index) == len(held(path)) == 2978 and held(path)["35"] == "again"
    found = [[match.path for match in result.matches] for result in index.search(vectors[:40], 3)]
    assert {len(paths) for paths in found} == {3} and not set(map(str, range(30))) & set(np.ravel(found))
    assert [result.matches[0].path for result in index.search(new[2:4])] == ["new 2", "new 3"]
    for hurt in (whole[:-1], whole[:-30] + b"?" + whole[-29:]):
        path.with_name("hurt").write_bytes(hurt)
        with pytest.raises(InputError, match="damaged"):
            Index(path.with_name("hurt"))


def test_the_threshold_follows_an_index_that_grows_by_adding(model, tagged, makers, tmp_path):
    vectors, labels = makers.clustered(400, 2)
    update_index(model, tagged(vectors[:20], labels[:20]), tmp_path / "index")
    before = (index := Index(tmp_path / "index", "cpu")).threshold().similarity
    index.add(vectors[20:], labels[20:])
    assert index.threshold().similarity > before + 0.05


def test_threads_search_and_add_while_another_process_changes_the_index(large, makers):
    path, vectors = large
    code = """import sys, numpy
from metriclab.serving import Index
index = Index(*sys.argv[1:])
for row in range(20):
    index.add(numpy.eye(32)[row], "theirs")
    row % 8 or index.upgrade()
assert "torch" not in sys.modules"""
    index, new = Index(path, "cpu"), makers.clustered(12, 1, seed=9)[0]

    def work(number):
        index.add(new[number], "ours")
        while other.poll() is None:
            assert index.search(vectors[number], 3)[0].matches[0].path == str(number)

    with subprocess.Popen([sys.executable, "-c", code, path, "cpu"]) as other, ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(12)))
    index.reload()
    assert other.returncode == 0 and len(index) == 3032


def test_on_windows_an_open_index_is_not_mapped(model, photos, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.delattr("mmap.mmap")
        index = Index(path, "cpu")
    shutil.rmtree(photos / "c1")
    update_index(model, photos, path)
    assert len(index.search(photos / "c0/0.png", 99)[0].matches) == 24
