import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from metriclab.cache.folders import cache_dir
from metriclab.data.check import check_samples
from metriclab.data.decoding import open_image
from metriclab.data.readers.folder import read_folder
from metriclab.data.readers.vectors import read_vectors
from metriclab.data.samples import Benchmark
from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError


@pytest.fixture
def samples(tmp_path, photo):
    for label in "abc":
        for number in range(3):
            photo(tmp_path / label / f"{number}.bmp")
    time.sleep(0.03)  # a file written within the last clock tick is not remembered
    return read_folder(tmp_path)


def files_read(samples, **options):
    totals = [0]
    check_samples(samples, progress=lambda done, total: totals.append(total), **options)
    return totals[-1]


def test_clean_data_has_no_warnings(samples):
    check = check_samples(samples)
    check.require_usable()
    assert check.warnings() == []
    assert len(set(check.samples.digests)) == 9
    assert "Class sizes: 3 to 3, median 3." in check.lines()


def test_all_broken_and_missing_files_are_named_at_once(samples, tmp_path, photo):
    half = photo(tmp_path / "a/half.jpg", (64, 64))
    half.write_bytes(half.read_bytes()[:1500])
    (tmp_path / "b/empty.png").touch()
    samples = read_folder(tmp_path)
    (tmp_path / "c/1.bmp").unlink()
    with pytest.raises(InputError, match="skip_broken") as error:
        check_samples(samples).require_usable()
    skipping = check_samples(samples, skip_broken=True)
    skipping.require_usable()
    assert len(skipping.samples) == 8
    for text in (str(error.value), "\n".join(skipping.warnings()), "\n".join(skipping.lines())):
        assert all(line in text for line in ("a/half.jpg: damaged", "b/empty.png: not a", "c/1.bmp: missing"))


@pytest.mark.parametrize("skip_broken", [False, True])
def test_a_wrong_root_is_never_usable(samples, tmp_path, skip_broken):
    check = check_samples(replace(samples, root=tmp_path / "a"), skip_broken)
    assert any(line.startswith("Broken") and line.endswith(": 9") for line in check.lines())
    with pytest.raises(InputError, match="None of the images" if skip_broken else "Most of the 9 photos"):
        check.require_usable()


def test_a_box_outside_its_photo_is_broken(samples):
    boxes = np.full((9, 4), np.nan)
    boxes[:2] = (30, 0, 40, 10), (20.5, -3, 40, 10)
    check = check_samples(replace(samples, boxes=boxes), skip_broken=True)
    assert check.broken == (("a/0.bmp", "its box lies outside its 24×16 pixels"),)
    assert [check.samples.image(row).size for row in (0, 1)] == [(4, 10), (24, 16)]


def test_duplicates_lone_classes_and_counts_are_reported(samples, tmp_path, photo):
    shutil.copy(tmp_path / "a/0.bmp", tmp_path / "b/0.bmp")
    shutil.copy(tmp_path / "c/0.bmp", tmp_path / "c/2.bmp")
    photo(tmp_path / "d/0.bmp")
    splits = np.array(["train"] * 8 + ["test"] * 2)
    benchmark = Benchmark("Birds", (("train", 8, 3), ("test", 5, 2)))
    check = check_samples(replace(read_folder(tmp_path), splits=splits, benchmark=benchmark))
    check.require_usable()
    assert (check.duplicates_across_labels, check.duplicates_across_splits) == ([[0, 3]], [[6, 8]])
    assert {"  a/0.bmp (a, train) = b/0.bmp (b, train)", "  d"} <= set(check.lines())
    counts, found = check.warnings()
    assert counts.endswith("comparable: test has 2 images of 2 classes, not 5 of 2.")
    assert "1 image under several labels, 1 image in several splits, 1 class with one image" in found


def test_only_changed_files_are_read_again(samples, tmp_path, photo):
    before = check_samples(samples).samples.digests
    assert files_read(samples) == 0
    path = tmp_path / "b/1.bmp"
    old = path.stat()
    os.utime(photo(path), ns=(old.st_atime_ns, old.st_mtime_ns))
    assert path.stat().st_size == old.st_size
    assert files_read(samples) == 1
    assert np.flatnonzero(check_samples(samples).samples.digests != before).tolist() == [4]


def test_checks_at_once_and_a_damaged_memory_give_the_same_digests(samples):
    with ThreadPoolExecutor(3) as pool:
        results = {tuple(check.samples.digests) for check in pool.map(check_samples, [samples] * 3)}
    assert files_read(samples) == 0
    for memory in cache_dir("checked").rglob("*.json"):
        memory.write_text('{"a/0.bmp": [1')
    assert results == {tuple(check_samples(samples).samples.digests)}


@pytest.mark.parametrize("box", [(np.nan,) * 4, (10.5, 20, 1090, 1250), (100, 100, 300, 200)])
def test_a_large_photo_gives_the_same_pixels_from_its_copy(tmp_path, photo, box):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(tmp_path / "a/large.jpg", (1301, 1103), exif=exif)
    time.sleep(0.03)
    direct = replace(read_folder(tmp_path), boxes=np.array([box]))
    for size in (32, 100):
        checked = check_samples(direct, reduce_to=size).samples
        assert min(open_image(checked.reduced_paths[0]).size) < max(2 * size, 101)
        for preprocessing in (Preprocessing(size, 0.875), Preprocessing(size, resize="squash")):
            np.testing.assert_array_equal(preprocessing(checked.image(0)), preprocessing(direct.image(0)))
    assert files_read(direct, reduce_to=100) == 0
    shutil.rmtree(cache_dir("reduced"))
    assert files_read(direct, reduce_to=100) == 1


def test_the_cache_may_be_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("METRICLAB_CACHE", "cache")
    (tmp_path / "photos/a").mkdir(parents=True)
    Image.new("RGB", (1200, 1200)).save(tmp_path / "photos/a/large.jpg")
    assert check_samples(read_folder("photos"), reduce_to=100).samples.image(0).size == (150, 150)


def test_small_photos_get_no_copy(samples):
    assert check_samples(samples, reduce_to=4).samples.reduced_paths is None


def test_vectors_pass_through(tmp_path):
    np.savez(tmp_path / "v.npz", embeddings=np.eye(3), labels=[0, 0, 1])
    samples = read_vectors(tmp_path / "v.npz")
    check = check_samples(samples)
    check.require_usable()
    assert check.samples.vectors is samples.vectors
    assert check.lines()[0].startswith("3 vectors of 2 classes")


def test_labels_spelled_almost_alike_are_pointed_out(samples):
    check = check_samples(replace(samples, labels=np.repeat(["red car", "Red  Car", "bus"], 3)))
    assert check.similar_labels == [["Red  Car", "red car"]]
    assert "1 label spelled in several ways" in check.warnings()[0]
