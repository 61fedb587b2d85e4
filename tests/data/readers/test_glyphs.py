from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from metriclab.data.check import check_samples
from metriclab.data.readers.glyphs import read_glyphs
from metriclab.errors import InputError


def test_the_default_has_distinct_characters_that_pixels_alone_cannot_match():
    samples = read_glyphs()
    assert np.unique(samples.labels, return_counts=True)[1].tolist() == [14] * 300
    characters = {chr(int(label[2:6], 16)) for label in samples.labels}
    assert "A" in characters
    assert not characters & {"\N{CYRILLIC CAPITAL LETTER A}", "\N{GREEK CAPITAL LETTER ALPHA}", "o", "Á"}

    pixels = np.stack([np.asarray(samples.image(row), np.float32) for row in range(14 * 60)])
    assert pixels.shape[1:] == (32, 32, 3)
    flat = pixels[..., 0].reshape(len(pixels), -1)
    assert flat.std(axis=1).min() > 6  # ink, and not just noise
    nearest = (np.corrcoef(flat) - 2 * np.eye(len(flat))).argmax(axis=1)
    assert (samples.labels[nearest] == samples.labels[: len(flat)]).mean() < 0.4


def test_drawing_is_seeded_and_safe_side_by_side(tmp_path, monkeypatch):
    def digests(seed):
        return check_samples(read_glyphs(5, 3, seed)).samples.digests.tolist()

    first = digests(0)
    monkeypatch.setenv("METRICLAB_CACHE", str(tmp_path))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(digests, [0, 0])) == [first, first]
    assert digests(1) != first


def test_too_many_classes_are_refused():
    with pytest.raises(InputError, match="fewer classes"):
        read_glyphs(classes=5000)
