import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from metriclab import load
from metriclab.errors import InputError
from metriclab.serving import Index, sync, update_index


@pytest.fixture
def path(model, photos, tmp_path):
    assert update_index(model, photos, tmp_path / "shop.index").added == 24
    return tmp_path / "shop.index"


def counts(changes):
    return changes.added, changes.changed, changes.removed, changes.embedded


def ranking(path, queries):
    matches = [match for result in Index(path, "cpu").search(queries, 100) for match in result.matches]
    return [(match.path, match.label) for match in matches], [match.similarity for match in matches]


def test_only_new_pixels_are_embedded_and_the_result_equals_a_fresh_index(model, photos, path, makers):
    assert counts(update_index(model, photos, path)) == (0, 0, 0, 0)
    makers.draw_photo(photos / "c9/0.png", 9)
    makers.draw_photo(photos / "c0/0.png", 8)
    (photos / "c1/0.png").unlink()
    (photos / "c2/0.png").rename(photos / "c3/moved.png")
    (photos / "c4/0.png").touch()
    for file in (photos / "c5").iterdir():  # the folder stays
        file.unlink()
    assert counts(update_index(model, photos, path)) == (2, 1, 6, 2)
    update_index(model, photos, fresh := path.with_name("fresh"))
    found, expected = ranking(path, photos / "c0"), ranking(fresh, photos / "c0")
    assert found[0] == expected[0] and found[1] == pytest.approx(expected[1], abs=1e-5)


def test_a_change_that_keeps_size_and_date_is_seen(model, makers, tmp_path):
    photo = makers.draw_photo(tmp_path / "photos/a.bmp", 1)
    update_index(model, photo.parent, tmp_path / "index")
    before = photo.stat()
    os.utime(makers.draw_photo(photo, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert counts(update_index(model, photo.parent, tmp_path / "index")) == (0, 1, 0, 1)


def test_a_csv_may_change_labels_and_boxes(model, photos, tmp_path):
    table, path = photos / "list.csv", tmp_path / "index"
    table.write_text("path,label,x0,y0,x1,y1\nc0/0.png,a,0,0,20,20\nc0/0.png,b,20,9,40,30\nc1/0.png,c,,,,\n")
    assert counts(update_index(model, table, path)) == (3, 0, 0, 3)
    table.write_text(table.read_text().replace(",a,", ",007,").replace("20,9", "20,8"))
    assert counts(update_index(model, table, path)) == (1, 1, 1, 1)
    best = [result.matches[0] for result in Index(path, "cpu").search(table)]
    assert [(m.label, m.box) for m in best] == [("007", (0, 0, 20, 20)), ("b", (20, 8, 40, 30)), ("c", None)]
    (photos / "c1/0.png").unlink()
    changes = update_index(model, table, path)
    assert changes.removed == 1 and changes.skipped == ("c1/0.png: missing",)


def test_broken_photos_are_named_and_tried_again(model, photos, path, makers):
    for name in ("c0/0.png", "c0/new.jpg"):
        (photos / name).write_bytes(b"no photo")
    changes = update_index(model, photos, path)
    assert [line.partition(": not a JPEG")[0] for line in changes.skipped] == ["c0/0.png", "c0/new.jpg"]
    assert len(Index(path)) == 23
    makers.draw_photo(photos / "c0/new.jpg", 0)
    assert counts(update_index(model, photos, path)) == (1, 0, 0, 1)


@pytest.mark.parametrize("state", ["missing", "empty", "broken", "another"])
def test_a_wrong_source_leaves_the_index_as_it_is(model, photos, path, makers, state):
    before = path.read_bytes()
    shutil.rmtree(photos)
    if state != "missing":
        photos.mkdir()
    if state == "broken":
        (photos / "a.jpg").write_text("no photo")
    if state == "another":
        makers.draw_photo(photos / "a.jpg", 50)
    with pytest.raises(InputError):
        update_index(model, photos, path, prune=state != "another")
    assert path.read_bytes() == before
    if state == "another":
        assert update_index(model, photos, path, prune=True).removed == 24


@pytest.mark.parametrize("attached", ["link", "mount", "automount"])
def test_photos_on_a_drive_that_is_away_are_kept(model, photos, tmp_path, monkeypatch, attached):
    folder, drive, path = photos / "c1", tmp_path / "drive", tmp_path / "index"
    place = folder
    if attached == "link":
        folder.symlink_to(place := folder.rename(tmp_path / "target"))
    monkeypatch.setattr(
        os.path, "ismount", lambda at: attached != "link" and Path(at) == folder and not drive.exists()
    )
    update_index(model, photos, path)
    place.rename(drive)
    if attached == "mount":
        folder.mkdir()
    for _ in range(2):
        changes = update_index(model, photos, path)
        assert counts(changes) == (0, 0, 0, 0) and changes.unreachable == tuple(
            f"c1/{i}.png" for i in range(4)
        )
    assert update_index(model, photos, shutil.copy(path, tmp_path / "copy"), prune=True).removed == 4
    (drive / "0.png").unlink()
    drive.replace(place)
    assert counts(update_index(model, photos, path)) == (0, 0, 1, 0)


def test_a_link_that_was_removed_is_dropped(model, photos, path, tmp_path):
    (photos / "c1").symlink_to((photos / "c1").rename(tmp_path / "target"))
    assert counts(update_index(model, photos, path)) == (0, 0, 0, 0)
    (photos / "c1").unlink()
    assert counts(update_index(model, photos, path)) == (0, 0, 4, 0)


def test_a_photo_that_cannot_be_read_just_now_is_kept(model, photos, path, monkeypatch):
    def digest(file, real=sync.digest_of):
        if file == photos / "c0/0.png":
            raise OSError(5, "Input/output error")
        return real(file)

    (photos / "c0/0.png").touch()
    monkeypatch.setattr(sync, "digest_of", digest)
    changes = update_index(model, photos, path)
    assert changes.unreachable == ("c0/0.png",) and counts(changes) == (0, 0, 0, 0)


def test_another_model_is_refused(model, photos, path, makers, tmp_path):
    other, before = (
        load(makers.make_run(tmp_path / "other", seed=1, held_out=False), "cpu"),
        path.read_bytes(),
    )
    other.embed_collection(photos).save(tmp_path / "theirs.npz")
    np.savez(tmp_path / "anyones.npz", embeddings=model.embed(photos), labels=range(24), paths=range(24))
    for writer, images in [
        (other, photos),
        (model, tmp_path / "theirs.npz"),
        (model, tmp_path / "anyones.npz"),
    ]:
        with pytest.raises(InputError, match=r"another model|which model"):
            update_index(writer, images, path)
    assert path.read_bytes() == before
    assert update_index(other, photos, path, rebuild=True).embedded == 24
    assert load(path).fingerprint == other.fingerprint


def test_a_file_that_is_no_index_is_not_replaced(model, photos, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not a metriclab index"):
        update_index(model, photos, notes, rebuild=True)
    assert notes.read_text() == "mine"


def test_a_second_writer_is_refused_and_a_reader_is_not_disturbed(model, photos, path):
    with FileLock(path.with_name(".shop.index.lock")), pytest.raises(InputError, match="Another process"):
        update_index(model, photos, path)
    reader, query = Index(path, "cpu"), photos / "c0/0.png"
    before = reader.search(query, 24)
    shutil.rmtree(photos / "c1")
    update_index(model, photos, path)
    assert reader.search(query, 24) == before and len(Index(path)) == 20


def test_a_kill_while_writing_leaves_the_old_index_and_the_next_run_tidies_up(run, model, photos, path):
    before = path.read_bytes()
    shutil.rmtree(photos / "c1")
    code = """import os, sys
from metriclab.serving import load, update_index
os.fsync = lambda file: os._exit(9)
update_index(load(sys.argv[1], "cpu"), *sys.argv[2:])"""
    assert subprocess.run([sys.executable, "-c", code, run, photos, path]).returncode == 9
    assert path.read_bytes() == before and list(path.parent.glob("*.partial"))
    assert update_index(model, photos, path).removed == 4
    assert not list(path.parent.glob("*.partial"))


def test_a_killed_update_keeps_what_it_had_embedded(run, model, photos, path):
    code = """import os, sys
from metriclab.serving import load, update_index
from metriclab.serving.journal import Journal
Journal.append = lambda self, *row, real=Journal.append: os._exit(9) if self.done == 16 else real(self, *row)
update_index(load(sys.argv[1], "cpu"), *sys.argv[2:])"""
    again = path.with_name("again.index")
    assert subprocess.run([sys.executable, "-c", code, run, photos, again]).returncode == 9
    with path.with_name(".again.index.work").open("ab") as file:
        file.write(b"half a record")
    assert counts(update_index(model, photos, again)) == (24, 0, 0, 8)
    assert ranking(again, photos / "c0")[0] == ranking(path, photos / "c0")[0]
    assert not list(path.parent.glob("*.work"))


def test_everything_can_move_and_the_index_stands_in_for_the_run(photos, path, tmp_path):
    threshold = Index(path).threshold()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    photos, path = photos.rename(elsewhere / photos.name), path.rename(elsewhere / path.name)
    (result,) = Index(path, "cpu").search(photos / "c2/1.png")
    assert (result.label, result.matches[0].path) == ("c2", str(photos / "c2/1.png"))
    assert counts(update_index(load(path, "cpu"), photos, path)) == (0, 0, 0, 0)
    assert Index(path).threshold() == threshold


@pytest.mark.posix
def test_the_file_has_the_usual_permissions_or_keeps_its_own(model, photos, path):
    assert path.stat().st_mode == (photos / "c0/0.png").stat().st_mode
    path.chmod(0o640)
    update_index(model, photos, path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_large_index_keeps_its_centroids_through_a_small_update(model, tagged, makers, tmp_path):
    vectors, labels = makers.clustered(200, 10)
    update_index(model, tagged(vectors[:1900], labels[:1900]), tmp_path / "index", exact_up_to=0)
    centres = Index(tmp_path / "index")._file.gallery.centroids
    assert counts(update_index(model, tagged(vectors, labels), tmp_path / "index", exact_up_to=0)) == (
        100,
        0,
        0,
        0,
    )
    index = Index(tmp_path / "index", "cpu")
    np.testing.assert_array_equal(index._file.gallery.centroids, centres)
    assert [result.label for result in index.search(tagged(vectors, labels), 1)] == list(labels)


def test_a_photo_edited_meanwhile_is_not_filed_under_its_old_bytes(model, makers, tmp_path, monkeypatch):
    photo = makers.draw_photo(tmp_path / "photos/a/2.png", 1)
    twin, before = shutil.copy(photo, photo.with_name("1.png")), photo.read_bytes()

    def edit_first(*args, real=model.embed_rows, **options):
        monkeypatch.undo()
        makers.draw_photo(photo, 2)
        return real(*args, **options)

    monkeypatch.setattr(model, "embed_rows", edit_first)
    for _ in range(2):
        assert not update_index(model, tmp_path / "photos", tmp_path / "index").skipped
        for result in Index(tmp_path / "index", "cpu").search([photo, twin]):
            own = next(match for match in result.matches if match.path == result.query)
            assert own.similarity == pytest.approx(1, abs=1e-5)
        photo.write_bytes(before)
