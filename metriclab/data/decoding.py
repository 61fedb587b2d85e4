"""The one decoder, for training and search alike: any photo in, upright RGB out."""

import io
import math
import struct
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from metriclab.data.bit_depth import rescale, to_uint8
from metriclab.errors import InputError

# Raise it with any change to the pixels that a file gives, and keep the old ones for stored models.
REVISION = 2
MAX_PIXELS = 80_000_000
LARGE_PIXELS = 1_000_000
# Pillow knows many more, some of which hand the file to another program.
FORMATS: tuple[str, ...] = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
if find_spec("pillow_heif"):  # metriclab-search has it only as an extra
    import_module("pillow_heif").register_heif_opener()
    FORMATS += ("HEIF",)
# Printers' colour profiles and editors' histories outgrow Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Box = tuple[float, float, float, float]
Render = Callable[[int, int], tuple[Image.Image, int]]


class BrokenImage(InputError):
    """An image that cannot be used. `reason` is the message without the file's name."""

    @property
    def reason(self) -> str:
        return str(self).rpartition(": ")[2]


class Picture(Image.Image):
    """An RGB image that is decoded lazily, since its pixels depend on the decoder's revision.

    A model's preprocessing calls `decode` with its own revision. Anything else sees the latest, in full.
    `render(revision, factor)` gives the whole of it, and how much of that factor it is already smaller by.
    """

    _is_lazy = False  # a pickled one has its pixels and nothing more

    def __init__(self, size: tuple[int, int], render: Render, corner: tuple[int, int] = (0, 0)) -> None:
        super().__init__()
        self._mode, self._size = "RGB", size  # as Pillow asks of its plugins
        self._render, self._corner, self._is_lazy = render, corner, True
        self.readonly = 1  # until something draws on it; from then on it is an ordinary image

    def decode(self, revision: int = REVISION, factor: int = 1) -> Image.Image:
        """The pixels by `revision`, reduced by up to `factor`."""
        if not self.readonly:
            return self.reduce(factor)
        image, scale = self._render(revision, factor)
        x, y = self._corner
        box = (x // scale, y // scale, -(-(x + self.width) // scale), -(-(y + self.height) // scale))
        image = image if box == (0, 0, *image.size) else image.crop(box)
        if factor < 1.25 * scale:  # too little is left to be worth resizing
            return image
        size = (-(-self.width // factor), -(-self.height // factor))
        return image.reduce(factor) if scale == 1 else image.resize(size, Image.Resampling.HAMMING)

    def crop(self, box: Box | None = None) -> Image.Image:
        if not self.readonly or box is None or (pixels := pixel_box(box, *self.size)) != tuple(box):
            return super().crop(box)
        (x0, y0, x1, y1), (x, y) = pixels, self._corner
        return Picture((x1 - x0, y1 - y0), self._render, (x + x0, y + y0))

    def load(self) -> Any:
        if self._is_lazy:
            self.im, self._is_lazy = self.decode().im, False
        return super().load()


def open_image(path: str | Path, box: Box | None = None) -> Image.Image:
    """Decode a file to upright RGB, cropped to `box`. One of over `MAX_PIXELS` is refused from its header."""
    image = _decode(partial(Path(path).open, "rb"), path)
    if box is None:
        return image
    if (pixels := pixel_box(box, *image.size)) is None:
        raise BrokenImage(f"{path}: its box lies outside its {image.width}×{image.height} pixels")
    return image.crop(pixels)


def decode_bytes(content: bytes, name: str | Path) -> Image.Image:
    """What `open_image` gives for a file with this content. Errors call it `name`."""
    return _decode(partial(io.BytesIO, content), name)


def _decode(opener: Callable[[], IO[Any]], name: str | Path) -> Image.Image:
    try:
        with opener() as file:
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return to_rgb(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        reason = f"over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
    except FileNotFoundError:
        reason = "missing"
    except UnidentifiedImageError:
        reason = "not a JPEG, PNG, HEIC, WebP, AVIF, TIFF, GIF, BMP or PPM image; convert it to one"
        reason += "" if "HEIF" in FORMATS else ". HEIC needs 'metriclab-search[heic]'"
    except Exception as error:  # on damaged files, Pillow's plugins raise errors of many types
        reason = getattr(error, "strerror", None) or f"damaged ({str(error).strip().replace(': ', ', ')})"
    raise BrokenImage(f"{name}: {reason}")


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with transparency on white. `image` is left as it was, and may be returned."""
    if isinstance(image, Picture):
        return image
    if isinstance(image, JpegImagePlugin.JpegImageFile) and image.width * image.height > LARGE_PIXELS:
        untouched = image.tile and not image.decoderconfig and not image.tell()
        if untouched and image.fp:
            length = image.fp.seek(0, io.SEEK_END)
            image.fp.seek(0)
            size = image.size[::-1] if _orientation(image) > 4 else image.size
            return Picture(size, _Jpeg(image.fp.read(length)))
    image.load()
    if image.mode.startswith(("I", "F")):
        # Pillow holds a TIFF's unsigned 32 bits as signed ones.
        unsigned = image.format == "TIFF" and image.getexif().get(ExifTags.Base.SampleFormat, 1) == 1
        image = _upright(image)
        values, clear = np.asarray(image), image.info.get("transparency")
        return Picture(
            image.size, lambda revision, _: (_from_high_bit_depth(values, unsigned, clear, revision), 1)
        )
    image = _upright(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


class _Jpeg:
    """Renders a large JPEG, whose decoder can skip the detail that a reduction by 2, 4 or 8 would drop."""

    last_scale = 8  # only a guess at what the next picture will be asked for: no pixel depends on it

    def __init__(self, content: bytes) -> None:
        self.at = cache(partial(self._decode, content))
        self.at(self.last_scale)  # damage must show when a file is opened

    def __call__(self, revision: int, factor: int) -> tuple[Image.Image, int]:
        _Jpeg.last_scale = scale = 1 if revision == 1 else min(2 ** (factor.bit_length() - 1), 8)
        return self.at(scale)

    @staticmethod
    def _decode(content: bytes, scale: int) -> tuple[Image.Image, int]:
        # Given a bare BytesIO, Pillow copies it to learn its length.
        image = Image.open(io.BufferedReader(io.BytesIO(content)), formats=["JPEG"])
        width = image.width
        image.draft(None, (max(width // scale, 1), max(image.height // scale, 1)))
        image.load()
        return to_rgb(image), round(width / image.width)


def _orientation(image: Image.Image) -> int:
    try:
        tag = image.getexif()[ExifTags.Base.Orientation]
    except (KeyError, SyntaxError, ValueError, struct.error):
        return 1
    return tag if tag in _TURNS else 1


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the EXIF block, and fails on some cameras' flawed ones."""
    if (orientation := _orientation(image)) == 1:
        return image
    turned = image.transpose(_TURNS[orientation])
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return turned


def _from_high_bit_depth(values: np.ndarray, unsigned: bool, clear: int | None, revision: int) -> Image.Image:
    """A grey image of over 8 bits, which Pillow's own conversion would clip to white."""
    if revision == 1:
        white = 65535 if values.dtype.kind != "f" else 1 if np.nan_to_num(values).max() <= 1 else 255
        grey = rescale(values.astype(np.float32), 0, white)
    else:
        grey = to_uint8(values.astype(np.uint32) if unsigned else values)
    if clear is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey).convert("RGB")


def pixel_box(box: Box, width: int, height: int) -> tuple[int, int, int, int] | None:
    """The whole pixels of an image that `box` touches, or None if it misses the image."""
    x0, y0 = max(math.floor(box[0]), 0), max(math.floor(box[1]), 0)
    x1, y1 = min(math.ceil(box[2]), width), min(math.ceil(box[3]), height)
    return (x0, y0, x1, y1) if x0 < x1 and y0 < y1 else None
