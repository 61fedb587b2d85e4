import numpy as np
import pytest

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
