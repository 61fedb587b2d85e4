"""The one decoder, for training and search alike: any photo in, upright RGB out."""

import math
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from metriclab.data.depth import keeping_contrast, scaled
from metriclab.errors import InputError

# Raise it with any change to the pixels that a file gives, and keep the old ones for stored models.
REVISION = 2
MAX_PIXELS = 80_000_000
# Pillow knows many more, some of which hand the file to another program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")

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


class BrokenImage(InputError):
    """An image that cannot be used. `reason` is the message without the file's name."""

    @property
    def reason(self) -> str:
        return str(self).rpartition(": ")[2]


class Picture(Image.Image):
    """An RGB image whose pixels depend on the revision of the decoder, so it waits to be asked for them.

    A model's preprocessing calls `decode` with its own revision. Anything else sees the latest.
    """

    def __init__(self, size: tuple[int, int], decode: Callable[[int], Image.Image]) -> None:
        super().__init__()
        self._mode, self._size = "RGB", size  # as Pillow asks of its plugins
        self.decode, self._waits = decode, True

    def load(self) -> Any:
        if getattr(self, "_waits", False):  # a pickled one has its pixels and nothing more
            self.im, self._waits = self.decode(REVISION).im, False
        return super().load()


def open_image(path: str | Path, box: Box | None = None) -> Image.Image:
    """Decode a file to upright RGB, cropped to `box`. One of over `MAX_PIXELS` is refused from its header."""
    image = _decode(path)
    if box is None:
        return image
    if (pixels := pixel_box(box, *image.size)) is None:
        raise BrokenImage(f"{path}: its box lies outside its {image.width}×{image.height} pixels")
    if isinstance(image, Picture):
        x0, y0, x1, y1 = pixels
        return Picture((x1 - x0, y1 - y0), lambda revision: image.decode(revision).crop(pixels))
    return image.crop(pixels)


def _decode(path: str | Path) -> Image.Image:
    try:
        with Path(path).open("rb") as file:
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return to_rgb(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        reason = f"over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
    except FileNotFoundError:
        reason = "missing"
    except UnidentifiedImageError:
        reason = "not a JPEG, PNG, WebP, AVIF, TIFF, GIF, BMP or PPM image; convert it to one"
    except Exception as error:  # on damaged files, Pillow's plugins raise errors of many types
        reason = getattr(error, "strerror", None) or f"damaged ({str(error).replace(': ', ', ')})"
    raise BrokenImage(f"{path}: {reason}")


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with transparency on white. `image` is left as it was, and may be returned."""
    if isinstance(image, Picture):
        return image
    image.load()
    if image.mode.startswith(("I", "F")):
        # Pillow holds a TIFF's unsigned 32 bits as signed ones.
        unsigned = image.format == "TIFF" and image.getexif().get(ExifTags.Base.SampleFormat, 1) == 1
        image = _upright(image)
        return Picture(
            image.size, partial(_from_deep, np.asarray(image), unsigned, image.info.get("transparency"))
        )
    image = _upright(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the EXIF block, and fails on some cameras' flawed ones."""
    try:
        turn = _TURNS[image.getexif()[ExifTags.Base.Orientation]]
    except (KeyError, SyntaxError, ValueError, struct.error):
        return image
    turned = image.transpose(turn)
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return turned


def _from_deep(values: np.ndarray, unsigned: bool, clear: int | None, revision: int) -> Image.Image:
    """Deep grey, which Pillow's own conversion would clip to white."""
    if revision == 1:
        white = 65535 if values.dtype.kind != "f" else 1 if np.nan_to_num(values).max() <= 1 else 255
        grey = scaled(values.astype(np.float32), 0, white)
    else:
        grey = keeping_contrast(values.astype(np.uint32) if unsigned else values)
    if clear is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey).convert("RGB")


def pixel_box(box: Box, width: int, height: int) -> tuple[int, int, int, int] | None:
    """The whole pixels of an image that `box` touches, or None if it misses the image."""
    x0, y0 = max(math.floor(box[0]), 0), max(math.floor(box[1]), 0)
    x1, y1 = min(math.ceil(box[2]), width), min(math.ceil(box[3]), height)
    return (x0, y0, x1, y1) if x0 < x1 and y0 < y1 else None
