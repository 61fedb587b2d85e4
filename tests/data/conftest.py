import itertools

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def photo():
    """A function that saves a picture of noise, a different one each time."""
    seeds = itertools.count()

    def save(path, size=(24, 16), **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(next(seeds)).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path, **options)
        return path

    return save


@pytest.fixture
def write(tmp_path):
    """A function that writes text, byte for byte, to a file in the test's folder."""

    def save(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save
