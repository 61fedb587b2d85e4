"""The one decoder, for training and search alike: any photo in, upright RGB out."""

import math
import struct
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from metriclab.errors import InputError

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


def open_image(path: str | Path, box: Box | None = None) -> Image.Image:
    """Decode a file to upright RGB, cropped to `box`. One of over `MAX_PIXELS` is refused from its header."""
    image = _decode(path)
    if box is None:
        return image
    if (pixels := pixel_box(box, *image.size)) is None:
        raise BrokenImage(f"{path}: its box lies outside its {image.width}×{image.height} pixels")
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
    image.load()
    image = _upright(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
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


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale deep grey, which Pillow's own conversion would clip to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def pixel_box(box: Box, width: int, height: int) -> tuple[int, int, int, int] | None:
    """The whole pixels of an image that `box` touches, or None if it misses the image."""
    x0, y0 = max(math.floor(box[0]), 0), max(math.floor(box[1]), 0)
    x1, y1 = min(math.ceil(box[2]), width), min(math.ceil(box[3]), height)
    return (x0, y0, x1, y1) if x0 < x1 and y0 < y1 else None
