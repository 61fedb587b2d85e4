import pickle

import numpy as np
import pytest
from PIL import Image

from metriclab.data.transforms import Augmentation, Preprocessing, reduction
from metriclab.errors import InputError


def ruler(width, height):
    """A picture whose red is x and whose green is y."""
    y, x = np.indices((height, width), np.uint8)
    return Image.fromarray(np.dstack([x, y, 0 * x]))


def extent(pixels):
    return np.array([pixels[0, 0, 0], pixels[0, 0, 1], pixels[-1, -1, 0], pixels[-1, -1, 1]], float)


@pytest.mark.parametrize(
    ("preprocessing", "box"),
    [
        (Preprocessing(100), (50, 0, 149, 99)),
        (Preprocessing(100, crop_fraction=0.5), (75, 25, 124, 74)),
        (Preprocessing(100, resize="squash"), (0, 0, 199, 99)),
    ],
)
def test_the_evaluation_rule_shows_the_right_part(preprocessing, box):
    pixels = pickle.loads(pickle.dumps(preprocessing))(ruler(200, 100))
    assert (pixels.shape, pixels.dtype, pixels.flags.writeable) == ((100, 100, 3), np.uint8, True)
    assert extent(pixels) == pytest.approx(box, abs=1)


@pytest.mark.parametrize(("resize", "view"), [("crop", (100, 100)), ("squash", (250, 100))])
def test_random_crops_keep_near_the_proportions_of_evaluation(resize, view):
    preprocessing, rng = Preprocessing(128, resize=resize), np.random.default_rng(0)
    boxes = np.array(
        [extent(Augmentation(0.5, 4 / 3)(ruler(250, 100), preprocessing, rng)) for _ in range(100)]
    )
    width, height = ((abs(boxes[:, 2:] - boxes[:, :2]) + 1) / view).T
    assert 0.48 < (width * height).min() < 0.55 < 0.9 < (width * height).max() < 1.03
    assert 0.73 < (width / height).min() < 0.85 < 1.2 < (width / height).max() < 1.37
    assert 30 < (boxes[:, 0] > boxes[:, 2]).sum() < 70


@pytest.mark.parametrize("size", [(1, 1), (255, 1), (2, 255), (40, 30)])
def test_augmentation_depends_only_on_the_generator(size):
    a, b = (Augmentation()(ruler(*size), Preprocessing(16), np.random.default_rng(3)) for _ in range(2))
    assert a.shape == (16, 16, 3)
    np.testing.assert_array_equal(a, b)


def test_reducing_twice_is_reducing_once():
    for width, height, size in np.random.default_rng(0).integers(1, (9000, 9000, 1200), (5000, 3)).tolist():
        factor = reduction(width, height, size)
        reduced = -(-width // factor), -(-height // factor)
        assert reduction(*reduced, size) == 1
        assert factor == 1 or min(reduced) >= 1.5 * size


@pytest.mark.parametrize(
    "make",
    [
        lambda: Preprocessing(0),
        lambda: Preprocessing(32, crop_fraction=1.1),
        lambda: Preprocessing(32, resize="pad"),
        lambda: Preprocessing(32, interpolation="cubic"),
        lambda: Augmentation(min_area=0),
        lambda: Augmentation(max_aspect=0.5),
    ],
)
def test_wrong_settings_are_refused(make):
    with pytest.raises(InputError):
        make()
