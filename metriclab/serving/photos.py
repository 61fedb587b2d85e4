"""What a caller may hand over as photos, brought to one form."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from metriclab.data.bit_depth import rescale, to_uint8
from metriclab.data.decoding import Box, Picture, decode_bytes, open_image, to_rgb
from metriclab.errors import InputError
from metriclab.paths import TABLE_SUFFIXES

if TYPE_CHECKING:
    from metriclab.serving.model import Model

Buffer = bytes | bytearray | memoryview
_CHANNELS = (1, 3, 4)


class Photo(NamedTuple):
    """An image that a caller gave, which is decoded only when `open` is called."""

    name: str  # the path as given, or the place among those given
    open: Callable[[], Image.Image]
    is_file: bool = False
    named: bool = True  # by more than its place
    label: str = ""  # by its folder or table
    box: Box | None = None


def as_photos(given: Any, model: "Model | None" = None) -> list[Photo]:
    """One or many paths, bytes, open files, PIL images, arrays or tensors.

    A folder or CSV stands for its images, and is read as the `model`'s training data was.
    """
    items = [given] if _is_one(given) else given
    return [photo for place, item in enumerate(items) for photo in _photos(item, f"image {place}", model)]


def _is_one(given: Any) -> bool:
    if isinstance(given, np.ndarray) and given.dtype.kind in "UO":
        return False
    if len(shape := list(getattr(given, "shape", []))) > 1:
        return len(shape) == 2 or (len(shape) == 3 and (shape[0] in _CHANNELS or shape[2] in _CHANNELS))
    return (
        isinstance(given, str | Buffer | Photo) or hasattr(given, "read") or not isinstance(given, Iterable)
    )


def _photos(item: Any, name: str, model: "Model | None") -> Iterator[Photo]:
    if hasattr(item, "read"):
        item = _contents(item, name)
    if isinstance(item, Photo):
        yield item
    elif isinstance(item, str | os.PathLike):
        if not os.fspath(item):
            raise InputError(f"The path of {name} is empty.")
        path = Path(item).expanduser()
        if path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES:
            from metriclab.data.readers.images import read_images

            samples = read_images(path, model.data_settings if model else None)
            for row, (file, label) in enumerate(
                zip(samples.paths.tolist(), samples.labels.tolist(), strict=True)
            ):
                yield Photo(
                    str(samples.root / file), partial(samples.image, row), True, True, label, samples.box(row)
                )
        else:
            yield Photo(str(item), partial(open_image, path), is_file=True)
    elif isinstance(item, Buffer):
        yield Photo(name, partial(decode_bytes, bytes(item), name), named=False)
    elif isinstance(item, Image.Image):
        if not item.width * item.height:
            raise InputError(f"There are no pixels in {name}.")
        try:
            image = to_rgb(item)  # now, since two threads must not load one image
        except OSError as error:
            raise InputError(f"Cannot decode {name}: {error}.") from error
        yield Photo(name, lambda: image, named=False)
    elif hasattr(item, "shape"):
        yield Photo(name, partial(_from_array, item, name), named=False)
    else:
        raise InputError(
            f"Give paths, bytes, files, PIL images or arrays; {name} is of type {type(item).__name__}."
        )


def _contents(file: Any, name: str) -> bytes:
    """All of an open file. A framework, or an earlier search, may have read some of it already."""
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        content = file.read()
    except ValueError:  # it is closed, or open as text
        content = None
    if not isinstance(content, bytes):
        raise InputError(
            f"Cannot read the bytes of {name}. Give a file that is open in binary mode, or its bytes."
        )
    return content


def _from_array(values: Any, name: str) -> Image.Image:
    if hasattr(values, "detach"):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    pixels = np.asarray(values)
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)):
        raise InputError(
            f"The shape of {name} is {tuple(values.shape)}. Give H×W, H×W×C or C×H×W, where C is 1, 3 or 4."
        )
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return Picture(
        (pixels.shape[1], pixels.shape[0]), lambda revision, _: (_to_8_bits(pixels, name, revision), 1)
    )


def _to_8_bits(pixels: np.ndarray, name: str, revision: int) -> Image.Image:
    # Colour outside the usual range has most likely been normalised, while grey comes in any range.
    high_bit_depth = pixels.ndim == 2 or (pixels.dtype == np.uint16 and pixels.shape[2] == 3)
    if pixels.dtype == np.uint8:
        return to_rgb(Image.fromarray(pixels))
    if revision > 1 and high_bit_depth and pixels.dtype.kind in "iuf" and np.isfinite(pixels).any():
        return to_rgb(Image.fromarray(to_uint8(pixels)))
    white = 65535 if pixels.dtype == np.uint16 else 255 if pixels.dtype.kind in "iu" else 1
    if pixels.dtype.kind not in "iufb" or not -1e-3 <= pixels.min() <= pixels.max() <= white + 1e-3:
        raise InputError(
            f"The {pixels.dtype} values of {name} must lie in 0..{white}. "
            "Give plain pixels: the model normalises them itself."
        )
    return to_rgb(Image.fromarray(rescale(pixels.astype(np.float32), 0, white)))
