from dataclasses import replace

import numpy as np
from PIL import Image

from metriclab.data.check import check_samples
from metriclab.data.duplicates import merged_groups
from metriclab.data.readers.folder import read_folder
from metriclab.data.readers.glyphs import read_glyphs


def picture(seed, size=(240, 180)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)).resize(
        size
    )


def groups_with_copies(samples):
    return merged_groups(check_samples(samples).samples)


def saved(root, images):
    (root / "a").mkdir()
    for name, image in images.items():
        image.save(root / "a" / name)
    return read_folder(root)


def test_many_copies_of_one_picture_are_one_set(tmp_path):
    sizes = {
        f"{side}.{kind}": picture(0).resize((side, side)) for side in range(60, 80) for kind in ("jpg", "png")
    }
    assert [len(rows) for rows in check_samples(saved(tmp_path, sizes)).duplicates] == [40]


def test_a_detail_a_colour_or_a_plain_shade_tells_pictures_apart(tmp_path):
    marked, grey = picture(0), picture(0).convert("L")
    marked.paste("white", (100, 100, 106, 106))
    plain = {f"plain{shade}.jpg": Image.new("L", (40, 40), shade) for shade in (100, 101, 102)}
    samples = saved(tmp_path, {"0.jpg": picture(0), "marked.jpg": marked, "grey.jpg": grey, **plain})
    assert groups_with_copies(samples) is None


def test_copies_join_the_groups_that_hold_them(tmp_path):
    samples = saved(tmp_path, {f"{row}.png": picture(seed) for row, seed in enumerate([0, 0, 1, 2, 3])})
    groups = groups_with_copies(replace(samples, groups=np.array(["", "x", "x", "y", ""])))
    assert groups.tolist() == ["copies 0"] * 3 + ["y", ""]


def test_glyphs_have_no_copies():
    assert not check_samples(read_glyphs(30, 6)).duplicates
