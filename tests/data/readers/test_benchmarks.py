import shutil

import numpy as np
import pytest

from metriclab.data.check import Check
from metriclab.data.readers.cars import read_cars
from metriclab.data.readers.cub import read_cub
from metriclab.data.readers.inshop import read_inshop
from metriclab.data.readers.sop import read_sop
from metriclab.data.splits import split_samples
from metriclab.errors import InputError


def assert_standard_split(samples, train, test):
    splits = split_samples(samples, val_fraction=0)
    assert (len(splits.train), len(splits.test), splits.test_classes_seen) == (train, test, False)
    assert Check(samples).warnings() == []


def test_real_cub_has_the_class_disjoint_split(real_data):
    samples = read_cub(real_data / "CUB_200_2011")
    assert_standard_split(samples, 5864, 5924)
    assert samples.image(0).mode == "RGB"


@pytest.fixture
def cub(write):
    write("cub/images.txt", "1 001.a/x 1.jpg\r\n2 101.b\\y.jpg\r\n\r\n")
    write("cub/image_class_labels.txt", "\ufeff2 101\n1\t1\n")
    write("cub/classes.txt", "1 001.a\n101 101.b\n")
    write("cub/images/001.a/x 1.jpg")
    return write("cub/bounding_boxes.txt", "2 5.0 6.0 10.0 20.0\n1 0 0 3 4\n").parent


@pytest.mark.parametrize("place", [".", "..", "images"])
def test_cub_is_found_from_a_level_above_or_below(cub, place):
    samples = read_cub(cub / place, crop=True)
    assert samples.root == cub
    assert samples.paths.tolist() == ["images/001.a/x 1.jpg", "images/101.b/y.jpg"]
    assert (samples.labels.tolist(), samples.splits.tolist()) == (["001.a", "101.b"], ["train", "test"])
    assert samples.boxes.tolist() == [[0, 0, 3, 4], [5, 6, 15, 26]]


def test_two_candidate_roots_are_refused(cub):
    shutil.copytree(cub, cub.parent / "copy")
    with pytest.raises(InputError, match="could be in"):
        read_cub(cub.parent)


@pytest.mark.parametrize(
    ("text", "message"), [("1 1\n2 x\n", "line 2"), ("1 1\n", "id 2"), ("", "lists nothing")]
)
def test_a_damaged_list_is_named(cub, text, message):
    (cub / "image_class_labels.txt").write_text(text)
    with pytest.raises(InputError, match=f"image_class_labels.txt.*{message}"):
        read_cub(cub)


def test_real_cars_in_the_devkit_layout(real_data):
    samples = read_cars(real_data / "cars196", crop=True)
    assert_standard_split(samples, 8054, 8131)
    assert (samples.paths[0], samples.labels[0]) == ("cars_train/00001.jpg", "Audi TTS Coupe 2012")
    assert samples.boxes[0].tolist() == [38, 115, 569, 375]


def test_real_cars_nested_twice_and_without_test_labels(real_data, tmp_path):
    shutil.copytree(real_data / "cars196/devkit", tmp_path / "car_devkit/devkit")
    for folder in ("cars_train", "cars_test"):
        (tmp_path / folder / folder).mkdir(parents=True)
    with pytest.raises(InputError, match=r"lacks .*cars_test_annos_withlabels\.mat"):
        read_cars(tmp_path)
    shutil.copy(real_data / "cars196/cars_test_annos_withlabels.mat", tmp_path)
    assert read_cars(tmp_path / "cars_train").paths[-1] == "cars_test/cars_test/08041.jpg"


@pytest.mark.parametrize(
    ("folder", "path"),
    [
        ("car_ims", "car_ims/000001.jpg"),
        ("car_data/car_data", "car_data/car_data/train/Ram C-V Cargo Van Minivan 2012/"),
    ],
)
def test_real_cars_in_the_other_layouts(real_data, tmp_path, folder, path):
    root = shutil.copytree(
        real_data / "cars196-other-indexes", tmp_path / "cars", copy_function=shutil.copyfile
    )
    root.chmod(0o755)
    (root / folder).mkdir(parents=True)
    samples = read_cars(root / folder)
    assert_standard_split(samples, 8054, 8131)
    assert np.strings.startswith(samples.paths, path).any()
    assert "Ram C/V Cargo Van Minivan 2012" in samples.labels


def test_cars_in_class_folders(write, tmp_path):
    write("names.csv", "".join(f"Car {number}/x\r\n" for number in range(1, 197)))
    write("anno_train.csv", "1.jpg,1,2,30,40,99\n\n")
    write("anno_test.csv", "1.jpg,1,2,30,40,98\n")
    (tmp_path / "car_data").mkdir()
    samples = read_cars(tmp_path)
    assert samples.paths.tolist() == ["car_data/train/Car 99-x/1.jpg", "car_data/test/Car 98-x/1.jpg"]
    assert (samples.splits.tolist(), samples.boxes) == (["test", "train"], None)
    write("anno_test.csv", "1.jpg,1,2,30,40,197\n")
    with pytest.raises(InputError, match=r"anno_test\.csv, line 1"):
        read_cars(tmp_path)


def test_sop(write, tmp_path):
    header = "image_id class_id super_class_id path\n"
    write("sop/Ebay_train.txt", f"{header}1 1 1 bicycle_final/111_0.JPG\n2 1 1 bicycle_final/111_1.JPG \n")
    write("sop/Ebay_test.txt", f"{header}3 11319 1 bicycle_final/251_0.JPG\n")
    samples = read_sop(tmp_path)
    assert samples.paths[1] == "bicycle_final/111_1.JPG"
    assert samples.labels.tolist() == ["1", "1", "11319"]
    assert samples.splits.tolist() == ["train", "train", "test"]


@pytest.mark.parametrize(
    ("lists", "photos", "place"), [("", "", "."), ("Eval/", "Img/", "."), ("Eval/", "Img/", "Eval")]
)
def test_inshop(write, tmp_path, lists, photos, place):
    rows = [f"img/WOMEN/{s}.jpg      id_{i} {s}  \n" for i, s in ((1, "train"), (2, "query"), (2, "gallery"))]
    write(f"{lists}list_eval_partition.txt", "".join(["3\nimage_name item_id evaluation_status\n", *rows]))
    first = write(f"{photos}img/WOMEN/train.jpg")
    samples = read_inshop(tmp_path / place)
    assert samples.root / samples.paths[0] == first
    assert samples.labels.tolist() == ["id_1", "id_2", "id_2"]
    assert samples.splits.tolist() == ["train", "query", "gallery"]


@pytest.mark.parametrize("read", [read_cub, read_cars, read_sop, read_inshop])
def test_a_wrong_root_is_named(tmp_path, read):
    with pytest.raises(InputError, match="no folder"):
        read(tmp_path / "absent")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty does not hold"):
        read(tmp_path / "empty")
