import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from metriclab.cache import arrays
from metriclab.cache.arrays import ArrayStore
from metriclab.cache.files import cached_folder, read_cached, write_cached
from metriclab.cache.folders import cache_dir
from metriclab.cache.leases import cache_lease
from metriclab.cli.main import main
from metriclab.data.check import check_samples
from metriclab.data.readers.folder import read_folder
from metriclab.data.readers.glyphs import read_glyphs
from metriclab.data.transforms import Preprocessing

NAME = "a" * 24
ROWS = np.random.default_rng(0).random((4, 25_000), np.float32)  # 100 kB each


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("METRICLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def add(key):
    with cache_lease():
        ArrayStore("tokens", NAME).add([key], ROWS[:1])


def stored(keys):
    with cache_lease():
        return "".join(sorted(ArrayStore("tokens", NAME).read(keys)))


def zero(path, start, length=16):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(length))


def fill_disk(monkeypatch, root):
    def refusing(path, mode="r", *args, real=Path.open, **options):
        if root in path.parents and mode[0] in "wa":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", refusing)


@pytest.mark.parametrize("mapped_bytes", [0, 10**9])
def test_damage_anywhere_never_gives_a_wrong_row(root, monkeypatch, mapped_bytes):
    monkeypatch.setattr(arrays, "_MAPPED_BYTES", mapped_bytes)
    store, rows = ArrayStore("tokens", NAME), ROWS[:, :8]
    store.add("abcd", rows)
    (file,) = root.glob("tokens/*/*")
    whole, counts = file.read_bytes(), set()
    for start in range(0, len(whole), 4):
        file.write_bytes(whole)
        zero(file, start, 4)
        found = store.read("abcd")
        counts.add(len(found))
        for key, row in found.items():
            np.testing.assert_array_equal(row, rows["abcd".index(key)])
    assert {0, 3} <= counts


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setenv("METRICLAB_CACHE_GB", "0.00035")
    for key in "abc":
        add(key)
    assert stored("a") == "a"
    add("d")
    assert stored("abcd") == "acd"


def test_a_run_may_exceed_the_limit_until_it_ends(monkeypatch):
    monkeypatch.setenv("METRICLAB_CACHE_GB", "0")
    with cache_lease():
        for key in "ab":
            ArrayStore("tokens", NAME).add([key], ROWS[:1])
        assert stored("ab") == "ab"
    assert stored("ab") == ""


def test_clearing_spares_another_process_until_it_is_killed(capsys):
    add("a")
    add("b")
    code = f"from metriclab.cache.arrays import *; ArrayStore('tokens', '{NAME}').read('a'); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as live:
        live.stdout.readline()
        assert main(["cache", "clear"]) == 0
        assert stored("ab") == "a" and "live run" in capsys.readouterr().out
        live.kill()
    assert main(["cache", "clear"]) == 0
    assert stored("ab") == ""


def test_clearing_removes_only_what_metriclab_wrote(root, tmp_path):
    own = [
        "notes.txt",
        "features/a.pt",
        "tokens/mine/00.png",
        f"tokens/{NAME}/notes.txt",
        "leases/flat.lease",
    ]
    released = [f"features/{NAME}/{'b' * 32}.pt", f"reduced/v1-pillow12.0.0/{'b' * 32}-0-0-9-9-by2.ppm"]
    outside = tmp_path / "elsewhere" / "00.png"
    for file in [*(root / name for name in own + released), outside]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("text")
    (root / "features" / ("c" * 24)).symlink_to(outside.parent)
    add("a")
    assert main(["check", "data.classes=30", "data.per_class=6", "batch_size=16"]) == 0
    assert main(["cache", "clear"]) == 0
    left = {file for file in root.rglob("*") if file.is_file() and file.suffix != ".lock"}
    assert left == {root / name for name in own} and outside.exists()


def test_showing_creates_nothing_and_needs_no_torch(root):
    code = (
        "import sys; from metriclab.cli.main import main; main(['cache']); main(['cache', 'clear']);"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert f"{root} holds 0.0 kB of at most 20.0 GB" in done.stdout and not root.exists()


@pytest.mark.parametrize("typed", ["lots", "-1", "nan"])
def test_a_mistyped_limit_is_named(typed, monkeypatch, capsys):
    monkeypatch.setenv("METRICLAB_CACHE_GB", typed)
    assert main(["cache"]) == 2 and "METRICLAB_CACHE_GB" in capsys.readouterr().err


@pytest.mark.posix
@pytest.mark.parametrize("before", ["nothing", "a cache", "other files"])
def test_the_cache_is_private(before, root):
    if before != "nothing":
        (root / "reduced" / "v1-pillow12.0.0").mkdir(parents=True)
        for folder in (root, *root.rglob("*")):
            folder.chmod(0o755)
    if before == "other files":
        (root / "notes.txt").touch()
    add("a")
    assert {path.stat().st_mode & 0o777 for path in root.rglob("*") if path.is_dir()} == {0o700}
    assert root.stat().st_mode & 0o777 == (0o755 if before == "other files" else 0o700)


@pytest.mark.parametrize("fault", ["a file", "no home", "full"])
def test_a_run_needs_no_cache(fault, root, monkeypatch, train, few_glyphs):
    expected = train(*few_glyphs, "backbone.frozen=true").curves()
    (root / "file").touch()
    places = {"a file": root / "file", "no home": "~no such user/cache", "full": root / "new"}
    monkeypatch.setenv("METRICLAB_CACHE", str(places[fault]))
    fill_disk(monkeypatch, root)
    assert train(*few_glyphs, "backbone.frozen=true").curves() == expected


def test_damaged_glyphs_and_results_of_the_check_are_made_again(root):
    read_glyphs(5, 3)
    time.sleep(0.03)  # a file that is newer than this is not remembered
    expected = check_samples(read_glyphs(5, 3)).samples.digests.tolist()
    (memory,) = root.glob("checked/*/*.json")
    memory.write_bytes(memory.read_bytes().replace(expected[0].encode(), b"0" * 32))
    assert check_samples(read_glyphs(5, 3)).samples.digests.tolist() == expected
    for damage in (Path.unlink, lambda glyph: zero(glyph, 200)):
        damage(next(root.rglob("01.png")))
        samples = check_samples(read_glyphs(5, 3)).samples
        assert samples.digests.tolist() == expected and root in samples.root.parents


def test_a_full_disk_loses_nothing(root, monkeypatch, capsys):
    fill_disk(monkeypatch, root)
    np.testing.assert_array_equal(ArrayStore("tokens", NAME).add("abcd", ROWS)["c"], ROWS[2])
    write_cached(file := cache_dir("checked", NAME) / "file", b"text")
    folder = cached_folder("glyphs", NAME, lambda folder: (folder / "0.png").write_text("text"))
    assert read_cached(file) is None and (folder / "0.png").read_text() == "text"
    assert capsys.readouterr().err.count("Cannot write to the cache") == 1


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda copy: os.truncate(copy, 5000), lambda copy: zero(copy, 900, 900)]
)
def test_the_photo_stands_in_for_a_damaged_copy(damage, tmp_path):
    (tmp_path / "photos/a").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(1100, 1200, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photos/a/large.jpg")
    samples, prepare = (
        check_samples(read_folder(tmp_path / "photos"), reduce_to=64).samples,
        Preprocessing(64),
    )
    expected = prepare(samples.image(0))
    damage(Path(samples.reduced_paths[0]))
    np.testing.assert_array_equal(prepare(samples.image(0)), expected)
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(prepare(samples.image(0)), expected)
