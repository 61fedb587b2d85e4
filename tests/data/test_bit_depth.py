import json
import struct

import numpy as np
import pytest
from PIL import Image

import metriclab
from metriclab.data.check import check_samples
from metriclab.data.decoding import open_image
from metriclab.data.readers.csv import read_csv
from metriclab.data.transforms import Preprocessing

GREY = np.random.default_rng(0).integers(0, 256, (48, 48))
DEEP = {
    "12 bits in 16": (GREY * 16).astype(np.uint16),
    "10 bits in 16": (GREY * 4).astype(np.uint16),
    "16 bits with an offset": (GREY + 30_000).astype(np.uint16),
    "a hot pixel": np.where(np.arange(48 * 48).reshape(48, 48) == 5, 65535, GREY * 16).astype(np.uint16),
    "32 bits": (GREY * 100_000).astype(np.int32),
    "signed": (GREY * 8 - 1000).astype(np.int32),
    "counts": (GREY * 16 + 300).astype(np.float32),
    "tiny floats": (GREY * 1e-9).astype(np.float32),
    "a gap": np.where(GREY == 0, np.nan, GREY * 7.0).astype(np.float32),
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_grey_keeps_its_contrast(tmp_path, kind):
    Image.fromarray(DEEP[kind]).save(tmp_path / "a.tif")
    assert np.abs(np.asarray(open_image(tmp_path / "a.tif"))[..., 0] - GREY).mean() < 1


def test_unsigned_32_bits_do_not_wrap(tmp_path):
    Image.fromarray((GREY * 2**24).astype(np.uint32).view(np.int32)).save(path := tmp_path / "a.tif")
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, sample_format) for sample_format in (2, 1))
    path.write_bytes(path.read_bytes().replace(signed, unsigned))
    assert np.abs(np.asarray(open_image(path))[..., 0] - GREY).mean() < 1


@pytest.mark.parametrize(("white", "dtype"), [(1, "f4"), (255, "f4"), (4095, "u2"), (65535, "u2")])
def test_a_usual_range_keeps_its_brightness(tmp_path, white, dtype):
    dim = GREY // 2 + 40
    Image.fromarray((dim * white / 255).astype(dtype)).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(np.asarray(open_image(tmp_path / "a.tif"))[..., 0], dim)


def test_the_rule_travels_with_the_model(train, few_glyphs, tmp_path):
    run = train(*few_glyphs, "trainer.max_steps=0").path
    model = metriclab.load(run)
    for values in DEEP.values():
        Image.fromarray(values).save(tmp_path / "a.tif")
        for form in (values, Image.fromarray(values)):
            np.testing.assert_array_equal(model.embed(form), model.embed(tmp_path / "a.tif"))

    stored = json.loads((run / "model.json").read_text())
    del stored["encoder"]["preprocessing"]["revision"]
    (run / "model.json").write_text(json.dumps(stored))
    old = metriclab.load(run).preprocessing
    assert repr(old) == "Preprocessing(size=32, crop_fraction=1.0, resize='squash', interpolation='bilinear')"
    assert old(Image.fromarray(DEEP["12 bits in 16"])).max() < 16
    assert old(Image.fromarray(DEEP["counts"])).min() == 255


@pytest.mark.parametrize("revision", [1, 2])
def test_a_reduced_copy_gives_the_same_pixels(tmp_path, write, revision):
    ramp = np.add.outer(np.arange(1500), np.arange(1600)).astype(np.float32) * 3 + 9000
    Image.fromarray(ramp).save(tmp_path / "a.tif")
    samples = read_csv(write("t.csv", "path,label,x0,y0,x1,y1\na.tif,1\na.tif,1,5,9,1200,1100\n"))
    checked = check_samples(samples, reduce_to=32, revision=revision).samples
    rule = Preprocessing(32, revision=revision)
    for row in range(2):
        np.testing.assert_array_equal(rule(checked.image(row)), rule(samples.image(row)))
