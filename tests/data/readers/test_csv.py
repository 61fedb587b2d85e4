import json
import unicodedata

import numpy as np
import pandas as pd
import pytest

from metriclab.cli.main import main
from metriclab.data.readers.csv import read_csv
from metriclab.data.readers.images import read_images
from metriclab.errors import InputError


def test_labels_are_returned_as_typed(write):
    labels = ["007", "7", "7.0", "NA", "4006381333931", "=1+1"]
    samples = read_csv(write("t.csv", "path,label\n" + "".join(f"a.jpg,{label}\n" for label in labels)))
    assert samples.labels.tolist() == labels
    assert (samples.splits, samples.groups, samples.boxes) == (None, None, None)


def test_paths_are_relative_to_the_file_or_absolute(write, photo, tmp_path):
    near, far = photo(tmp_path / "lists/a/1.png", (5, 5)), photo(tmp_path / "2.png", (7, 7))
    samples = read_csv(write("lists/t.csv", f"path,label\na\\1.png,x\n{far},x\n..\\2.png,x\n"))
    assert samples.root / samples.paths[0] == near
    assert [samples.image(row).width for row in range(3)] == [5, 7, 7]


def test_optional_columns(write):
    text = "Path;Label;Split;Group;x0;y0;x1;y1\na;1;Train;g;0,5;1;10;20\nb;1;validation;;;;;\nc;1;TEST;\n"
    samples = read_csv(write("t.csv", text))
    assert samples.splits.tolist() == ["train", "val", "test"]
    assert samples.groups.tolist() == ["g", "", ""]
    np.testing.assert_array_equal(samples.boxes[:2], [[0.5, 1, 10, 20], [np.nan] * 4])


def test_other_column_names(write):
    path = write("t.csv", "File name,SKU,set,split,l,t,r,b\na,1,test,0.8,1,2,3,4\n")
    samples = read_csv(path, "file_name", "sku", "set", box_columns=["l", "t", "r", "b"])
    assert (samples.labels[0], samples.splits[0], samples.box(0)) == ("1", "test", (1, 2, 3, 4))
    assert read_csv(path, "file_name", "sku", None).splits is None
    with pytest.raises(InputError, match="Unknown column 'item'"):
        read_csv(path, "file_name", "sku", None, "item")
    with pytest.raises(InputError, match=r"Name the columns path and label, or set data.path_column"):
        read_csv(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na,1\n\nb, \nc,\n", "line 4: label is blank.*line 5"),
        ("path,label\n,1\n", "line 2: path is blank"),
        ("path,label,split\na,1,trian\n", "line 2: split 'trian' is not one of"),
        ("path,label,split\na,1,train\nb,1,\n", "line 3: split is blank"),
        ("path,label,x0,y0,x1\na,1,1,2,3\n", "Unknown column 'y1'"),
        ("path,label,x0,y0,x1,y1\na,1,1,2,,4\n", "line 2: x1 needs a number"),
        ("path,label,x0,y0,x1,y1\na,1,50,2,30,4\n", "line 2: x1 '30' is not above x0"),
        ("path,label,x0,y0,x1,y1\na,1,0.1,0.2,0.5,0.9\n", "in pixels"),
    ],
)
def test_a_wrong_cell_is_refused_with_its_line(write, text, message):
    with pytest.raises(InputError, match=message):
        read_csv(write("t.csv", text))


def test_images_to_embed_need_no_labels(write):
    assert read_images(write("t.csv", "path\na.jpg\nb.jpg\n")).labels.tolist() == ["", ""]
    assert read_images(write("t.csv", "path;label\na.jpg;\nb.jpg;x\n")).labels.tolist() == ["", "x"]


def test_unused_columns_are_named(write):
    samples = read_csv(write("t.csv", ",Path,label,is_query,x_1\n0,a,1,True,5\n"))
    assert samples.notes == ("Columns of t.csv that are not used: is_query, x_1.",)


def test_a_blank_cell_does_not_lose_the_split_of_images_to_embed(write):
    samples = read_images(write("t.csv", "path,split\na,train\nb,\nc,test\n"))
    assert samples.splits.tolist() == ["train", "", "test"]
    assert "line 3" in samples.notes[0]


NAMES = [f"Vögel/{n}.1.png" for n in range(8)]


@pytest.mark.parametrize(
    ("folder", "listed"),
    [
        ("train_images", lambda name: name),
        ("images/images", lambda name: name),
        (".", lambda name: name.removesuffix(".png")),
        (".", lambda name: unicodedata.normalize("NFD", name)),
        ("train", lambda name: unicodedata.normalize("NFD", name.removesuffix(".png"))),
    ],
)
def test_photos_are_found_where_and_as_people_list_them(write, photo, tmp_path, folder, listed):
    files = [photo(tmp_path / folder / name) for name in NAMES]
    photo(tmp_path / "test_images/Vögel/other.png")
    path = write("t.csv", "path,label\n" + "".join(f"{listed(name)},a\n" for name in NAMES))
    for samples in (read_csv(path), read_csv(path, image_root=folder), read_images(path)):
        assert all(file.samefile(samples.root / n) for file, n in zip(files, samples.paths, strict=True))


def test_one_decomposed_name_among_many_is_found(write, photo, tmp_path):
    file = photo(tmp_path / unicodedata.normalize("NFD", "é.png"))
    samples = read_csv(write("t.csv", "path,label\na.png,a\né.png,a\n" + "a.png,a\n" * 500))
    assert file.samefile(samples.root / samples.paths[1])


def test_a_doubtful_place_or_name_is_refused(write, photo, tmp_path):
    for name in ("masks/1.png", "photos/1.png", "photos/1.jpg"):
        photo(tmp_path / name)
    path = write("t.csv", "path,label\n1,a\n")
    with pytest.raises(InputError, match=r"in masks or in photos. Set data.image_root"):
        read_csv(path)
    with pytest.raises(InputError, match=r"could be 1.jpg or 1.png"):
        read_csv(path, image_root="photos")
    assert read_csv(path, image_root=tmp_path / "masks").paths.tolist() == ["1.png"]


def test_json_lines_keep_labels_as_typed(write):
    labels = [7, "007", 10**20 + 1, "2024-01-02", 7.0]
    rows = (json.dumps({"file_name": "a.jpg", "label": label, "tags": ["x"]}) for label in labels)
    path = write("metadata.jsonl", "\n".join(rows) + "\n\n")
    assert read_csv(path).labels.tolist() == read_images(path).labels.tolist() == list(map(str, labels))
    with pytest.raises(InputError, match="line 2: label is blank"):
        read_csv(write("t.jsonl", '{"path": "a", "label": 1}\n{"path": "b", "label": null}'))
    with pytest.raises(InputError, match="line 1: expected one JSON object a line"):
        read_csv(write("t.json", '[{"path": "a", "label": 1}]'))


def test_parquet(write, tmp_path):
    columns = {
        "path": ["a", "b"],
        "label": [2**60, 2**60 + 1],
        "group": [1.0, np.nan],
        "blob": [b"\xff", b""],
    }
    frame = pd.DataFrame(columns | {"split": pd.Categorical(["train", "test"])}, index=[9, 4])
    frame.to_parquet(path := tmp_path / "t.parquet")
    samples = read_csv(path)
    assert samples.labels.tolist() == [str(2**60), str(2**60 + 1)]
    assert (samples.groups.tolist(), samples.splits.tolist()) == (["1", ""], ["train", "test"])
    with pytest.raises(InputError, match="'blob' holds lists or files"):
        read_csv(path, "blob")
    with pytest.raises(InputError, match=r"Cannot read .*t.parquet"):
        read_csv(write("t.parquet", path.read_bytes()[:-9]))


def test_a_group_that_is_a_category_is_refused_and_a_camera_is_not(write):
    def listing(group):
        return write("t.csv", "path,label,group\n" + "".join(f"a,{n // 6},{group(n)}\n" for n in range(180)))

    with pytest.raises(InputError, match=r"looks like a category.*data.group_column=null"):
        read_csv(path := listing(lambda n: n // 30))
    assert read_csv(path, group_column=None).groups is None
    assert len(set(read_csv(listing(lambda n: n % 3)).groups)) == 3


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("anchor,positive,negative\na,b,c", ()),
        ("Anchor,Positive,Negative\na.jpg,b.jpg,c.jpg", ("anchor", "positive")),
        ("img1,img2,same\na.jpg,b.jpg,1", ()),
        ("image_a,image_b,label\na.jpg,b.jpg,1\na.jpg,c.jpg,0", ("image_a",)),
    ],
)
def test_pairs_and_triplets_are_not_taken_for_labels(write, text, columns):
    with pytest.raises(InputError, match="lists pairs or triplets"):
        read_csv(write("t.csv", text), *columns)


def test_most_photos_missing_is_said_once_with_what_is_there(write, photo, tmp_path, capsys):
    for n in range(40):
        photo(tmp_path / f"lists/img_{n:02}.png")
    path = write("lists/t.csv", "path,label\n" + "".join(f"{n}.png,{n // 4}\n" for n in range(40)))
    assert main(["check", "data=csv", f"data.root={path}", "backbone=tiny"]) == 2
    said = "".join(capsys.readouterr())
    assert said.count(".png") < 10 and "holds img_00.png" in said and "data.image_root" in said
    with pytest.raises(InputError, match="Most of the 40 photos are missing"):
        read_images(path)
