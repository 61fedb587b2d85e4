import pytest

from metriclab.data.readers.folder import read_folder
from metriclab.data.readers.images import read_images
from metriclab.errors import InputError


@pytest.fixture
def tree(write, tmp_path):
    def make(*names):
        for name in names:
            write(f"Vögel (2024), [neu]/{name}")
        return tmp_path / "Vögel (2024), [neu]"

    return make


def test_clutter_is_passed_over(tree):
    clutter = (
        ".DS_Store",
        "a/._x.jpg",
        "__MACOSX/a/x.jpg",
        "a/Thumbs.db",
        "LICENSE",
        "a/.ipynb_checkpoints/x.jpg",
    )
    samples = read_folder(tree("7/y.PNG", "007/x.JPG", "a/z.webp", *clutter))
    assert samples.paths.tolist() == ["007/x.JPG", "7/y.PNG", "a/z.webp"]
    assert (samples.labels.tolist(), samples.splits, samples.notes) == (["007", "7", "a"], None, ())


def test_nested_folders(tree):
    root = tree("shoes/red/1.jpg", "hats/red/1.jpg", "hats/2.jpg")
    assert read_folder(root).labels.tolist() == ["hats", "hats/red", "shoes/red"]
    assert read_folder(root, label_depth=1).labels.tolist() == ["hats", "hats", "shoes"]


@pytest.mark.parametrize("wrapper", ["", "export/"])
def test_folders_already_divided(tree, wrapper):
    samples = read_folder(
        tree(*(wrapper + name for name in ("Train/a/1.jpg", "valid/a/1.jpg", "test/b/c/1.jpg")))
    )
    assert set(zip(samples.splits, samples.labels, strict=True)) == {
        ("train", "a"),
        ("val", "a"),
        ("test", "b/c"),
    }


@pytest.mark.parametrize(
    "tops",
    [("train", "eval"), ("day1", "day2", "day3"), ("export/fit", "export/holdout"), ("train/a", "train/b")],
)
def test_classes_that_recur_under_a_few_folders_are_refused_with_the_ways_out(tree, tops):
    root = tree(*(f"{top}/{item}/1.jpg" for top in tops for item in range(6)))
    with pytest.raises(InputError, match=r"recur under .* name them train, val and test.*label_depth: -1"):
        read_folder(root)
    assert set(read_folder(root, label_depth=-1).labels) == set("012345")
    assert len(set(read_folder(root, label_depth=3).labels)) == 6 * len(tops)


def test_views_of_items(tree):
    root = tree(*(f"{item}/{view}/1.jpg" for item in range(8) for view in ("front", "back")))
    assert "data.label_depth=1" in read_folder(root).notes[0]
    samples = read_folder(root, label_depth=1)
    assert (set(samples.labels), samples.notes) == (set("01234567"), ())


def test_numbered_classes_in_many_categories_stay_apart(tree):
    root = tree(*(f"alphabet{top}/character{n}/1.jpg" for top in range(12) for n in range(14)))
    assert len(set(read_folder(root).labels)) == 12 * 14


def test_no_class_vanishes_unnamed(tree):
    root = tree("a/1.jpg", "a/1.CR2", "a/1.xmp", "raw/1.NEF", "odd/1.xyz", "some/1.jpg", "some/2.dng")
    (root / "gone").symlink_to(root / "unplugged")
    (root / "void").mkdir()
    for samples in (read_folder(root), read_images(root)):
        named = {note.split(":")[0].strip() for note in samples.notes[1:]}
        assert named == {"raw", "odd", "some", "gone", "void"}
    with pytest.raises(InputError, match=r"1\.NEF"):
        read_folder(root / "raw")


def test_a_class_may_be_called_train(tree):
    samples = read_folder(tree("bus/1.jpg", "train/1.jpg"))
    assert (samples.labels.tolist(), samples.splits) == (["bus", "train"], None)


def test_loose_images_are_noted_for_training_and_count_for_embedding(tree):
    root = tree("cover.jpg", "a/1.jpg")
    assert read_folder(root).paths.tolist() == ["a/1.jpg"]
    assert "cover.jpg" in read_folder(root).notes[0]
    assert read_images(root).labels.tolist() == ["", "a"]
    assert read_images(root / "cover.jpg").paths.tolist() == ["cover.jpg"]


def test_links_are_followed_but_not_in_circles(tree):
    root = tree("a/1.jpg")
    (root / "b").symlink_to(root / "a")
    (root / "a/up").symlink_to(root)
    assert read_folder(root).paths.tolist() == ["a/1.jpg", "b/1.jpg"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "no images"),
        (["1.jpg"], "no class folders"),
        (["train/1.jpg", "test/1.jpg"], "no class folders"),
        (["train/a/1.jpg", "test/a/1.jpg", "extra/a/1.jpg"], "but has images in 'extra'"),
    ],
)
def test_a_wrong_layout_is_named(tree, names, message):
    with pytest.raises(InputError, match=message):
        read_folder(tree(*names))


@pytest.mark.parametrize("names", [("seg_train/Item {}", "seg_test/item_{}"), ("{}/train", "{}/test")])
def test_a_split_that_is_spelled_or_nested_otherwise_is_refused(tree, names):
    root = tree(*(f"{name.format(item)}/1.jpg" for name in names for item in range(20)))
    with pytest.raises(InputError, match="recur under"):
        read_folder(root)
    assert "recur under" in read_images(root).notes[0]
