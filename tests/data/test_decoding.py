import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

from metriclab.data.decoding import decode_bytes, open_image, to_rgb
from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError

RED = Image.new("RGB", (8, 6), (200, 30, 30))


def palette(transparent):
    image = Image.new("P", (8, 6), 1)
    image.putpalette([0, 0, 0, 200, 30, 30])
    if transparent:
        image.info["transparency"] = 1
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.JPG", Image.new("L", (8, 6), 90), (90, 90, 90)),
        ("cmyk.jpg", RED.convert("CMYK"), (200, 30, 30)),
        ("palette.PNG", palette(False), (200, 30, 30)),
        ("clear palette.png", palette(True), (255, 255, 255)),
        ("clear palette.gif", palette(True), (255, 255, 255)),
        ("clear.png", Image.new("RGBA", (8, 6), (0, 0, 0, 0)), (255, 255, 255)),
        ("half clear.png", Image.new("LA", (8, 6), (0, 128)), (127, 127, 127)),
        ("deep.png", Image.new("I;16", (8, 6), 257 * 100), (100, 100, 100)),
        ("deep.tif", Image.new("I;16B", (8, 6), 257 * 100), (100, 100, 100)),
        ("deep.pgm", Image.new("I", (8, 6), 257 * 100), (100, 100, 100)),
        ("float.tif", Image.new("F", (8, 6), 0.2), (51, 51, 51)),
        ("bits.bmp", Image.new("1", (8, 6), 1), (255, 255, 255)),
        ("photo.webp", RED, (200, 30, 30)),
        ("photo.heic", RED, (200, 30, 30)),
        ("photo.avif", RED, (200, 30, 30)),
    ],
)
def test_every_kind_of_image_becomes_rgb(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    decoded = open_image(tmp_path / name)
    assert (decoded.mode, decoded.size) == ("RGB", (8, 6))
    assert decoded.getpixel((4, 3)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_turned_upright_once(tmp_path, photo, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = photo(tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored))
    assert expected.shape[:2] == ((24, 16) if orientation > 4 else (16, 24))
    np.testing.assert_array_equal(open_image(path), expected)
    np.testing.assert_array_equal(to_rgb(open_image(path)), expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_flawed_exif_does_not_spoil_a_photo(tmp_path, photo, suffix):
    assert open_image(photo(tmp_path / f"a.{suffix}", exif=b"Exif\0\0nonsense")).size == (24, 16)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic"])
def test_half_a_file_is_refused(tmp_path, photo, suffix):
    path = photo(tmp_path / f"a.{suffix}", (64, 64))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"a.{suffix}: damaged"):
        open_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 12_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, photo, side):
    path = photo(tmp_path / "a.png")
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(InputError, match="limit of 80 megapixels"):
        open_image(path)


def test_postscript_is_never_interpreted(tmp_path):
    RED.save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(InputError, match="not a JPEG"):
        open_image(tmp_path / "a.jpg")


def test_a_heic_photo_is_turned_upright_once(tmp_path):
    image, exif = Image.new("RGB", (96, 64), "blue"), Image.Exif()
    image.paste("red", (0, 0, 48, 64))
    exif[0x0112] = 6
    image.save(tmp_path / "a.heic", exif=exif.tobytes())
    upright = open_image(tmp_path / "a.heic")
    assert upright.size == (64, 96) and upright.getpixel((32, 8)) == pytest.approx((255, 0, 0), abs=8)


def test_a_png_may_have_large_chunks(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "x" * 5_000_000, zip=True)
    RED.save(tmp_path / "a.png", pnginfo=text, icc_profile=bytes(3_000_000))
    np.testing.assert_array_equal(open_image(tmp_path / "a.png"), RED)


@pytest.fixture(params=[1, 6])
def large(tmp_path, request):
    """A large JPEG, and its upright pixels as Pillow gives them."""
    exif = Image.Exif()
    exif[0x0112] = request.param
    coarse = np.random.default_rng(0).integers(0, 256, (9, 9, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((1403, 1101)).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        return tmp_path / "a.jpg", ImageOps.exif_transpose(image)


@pytest.mark.parametrize("box", [None, (21, 13, 1090, 1100)])
@pytest.mark.parametrize("size", [32, 100, 224])
def test_a_large_jpeg_is_drafted_but_not_for_a_released_model(large, size, box):
    path, whole = large
    new, released = Preprocessing(size), Preprocessing(size, revision=1)
    expected = released(whole.crop(box))
    np.testing.assert_array_equal(released(open_image(path, box)), expected)
    assert 0 < np.abs(new(open_image(path, box)).astype(int) - expected).mean() < 2 + 200 / size
    np.testing.assert_array_equal(open_image(path, box), whole.crop(box))


def test_a_large_jpeg_gives_the_same_pixels_in_every_form(large):
    path, rule, looked_at = large[0], Preprocessing(64), open_image(large[0])
    looked_at.load()
    with Image.open(path) as opened:
        for form in (opened, looked_at, decode_bytes(path.read_bytes(), "upload")):
            np.testing.assert_array_equal(rule(form), rule(open_image(path)))


def test_what_is_drawn_on_a_large_jpeg_stays(large):
    image = open_image(large[0])
    ImageDraw.Draw(image).rectangle((0, 0, 2000, 2000), "black")
    assert not Preprocessing(64)(image).any() and not np.any(image.crop((0, 0, 9, 9)))


def test_a_damaged_large_jpeg_is_refused_as_it_is_opened(large):
    with pytest.raises(InputError, match="upload: damaged"):
        decode_bytes(large[0].read_bytes()[:9000], "upload")
