"""From a picture of any size to the square of pixels that a model takes."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from PIL import Image
from pydantic import model_validator

from metriclab.data.decoding import LARGE_PIXELS, REVISION, Box, Picture, to_rgb
from metriclab.errors import InputError, unknown

MAX_SIZE = 4096
INTERPOLATIONS = {method.name.lower(): method for method in Image.Resampling}


def reduction(width: int, height: int, size: int) -> int:
    """The whole factor by which a picture is reduced on its way to `size`.

    It is 1 for all but large pictures, and leaves 1.5 × `size` on the shorter side, for random crops.
    """
    return max(1, 2 * min(width, height) // (3 * size)) if width * height > LARGE_PIXELS else 1


def reduce_large(image: Image.Image, size: int, revision: int = REVISION) -> Image.Image:
    """The first step of every transform. Doing it again changes nothing, so the check can cache it."""
    image = to_rgb(image)
    if isinstance(image, Picture):
        image = image.decode(revision, reduction(*image.size, size))
    factor = reduction(*image.size, size)
    return image.reduce(factor) if factor > 1 else image


@dataclass(frozen=True)
class Preprocessing:
    """The rule for evaluation and search.

    `crop` takes the centre square, `crop_fraction` of the shorter side. `squash` takes the whole picture.
    `revision` is the decoder's, so that a stored model sees the pixels that it was trained on.
    """

    size: int
    crop_fraction: float = 1.0
    resize: Literal["crop", "squash"] = "crop"
    interpolation: str = "bicubic"
    revision: int = REVISION

    @model_validator(mode="before")
    @classmethod
    def _as_stored(cls, stored: Any) -> Any:
        return {"revision": 1} | stored if isinstance(stored, dict) else stored

    def __repr__(self) -> str:
        """A model's fingerprint is a hash of this, and the models of revision 1 did not name it."""
        shown = (
            f"{name}={value!r}" for name, value in asdict(self).items() if (name, value) != ("revision", 1)
        )
        return f"Preprocessing({', '.join(shown)})"

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or not 1 <= self.size <= MAX_SIZE:
            raise InputError(f"The image size must be a whole number from 1 to {MAX_SIZE}, not {self.size}.")
        if not 0 < self.crop_fraction <= 1:
            raise InputError(f"crop_fraction must be above 0 and at most 1, not {self.crop_fraction}.")
        if self.resize not in ("crop", "squash"):
            raise unknown("resize rule", self.resize, ("crop", "squash"))
        if self.interpolation not in INTERPOLATIONS:
            raise unknown("interpolation", self.interpolation, INTERPOLATIONS)
        if self.revision not in range(1, REVISION + 1):
            raise InputError(f"There is no revision {self.revision} of the decoder here. Upgrade metriclab.")

    def at(self, size: int | None) -> Self:
        """The same rule at another size, if one is given."""
        return replace(self, size=size or self.size)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """RGB picture → uint8, size × size × 3."""
        image = reduce_large(image, self.size, self.revision)
        width, height = image.size
        if self.resize == "squash":
            return self.resample(image, (0, 0, width, height))
        side = self.crop_fraction * min(width, height)
        x, y = (width - side) / 2, (height - side) / 2
        return self.resample(image, (x, y, width - x, height - y))

    def resample(self, image: Image.Image, box: Box, flip: bool = False) -> np.ndarray:
        """The `box` of `image`, resized and perhaps mirrored, in uint8, size × size × 3."""
        square = image.resize((self.size, self.size), INTERPOLATIONS[self.interpolation], box=box)
        return np.array(square.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else square)


@dataclass(frozen=True)
class Augmentation:
    """The augmentation of training images: a random resized crop and a horizontal flip.

    The crop's area and shape are relative to the largest view that the resize rule allows (a square for
    `crop`, the whole picture for `squash`), so training sees things in the proportions that evaluation does.

    Args:
        min_area: The smallest crop, as a fraction of that view's area. The default is 0.8.
        max_aspect: The most by which the crop's aspect ratio differs from the view's, as a factor either way.
            The default is 1.33.
        flip: Mirror half of the images, which is the default.

    Raises:
        InputError: `min_area` is not above 0 and at most 1, or `max_aspect` is below 1.

    Examples:
        >>> import numpy as np
        >>> from PIL import Image
        >>> from metriclab.data.transforms import Augmentation, Preprocessing
        >>> augment = Augmentation(min_area=0.5, flip=False)
        >>> augment(Image.new("RGB", (80, 60)), Preprocessing(32), np.random.default_rng(0)).shape
        (32, 32, 3)
    """

    min_area: float = 0.8
    max_aspect: float = 1.33
    flip: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.min_area <= 1:
            raise InputError(f"min_area must be above 0 and at most 1, not {self.min_area}.")
        if not 1 <= self.max_aspect < math.inf:
            raise InputError(f"max_aspect must be 1 or more, not {self.max_aspect}.")

    def __call__(
        self, image: Image.Image, preprocessing: Preprocessing, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw one random view of an image.

        Args:
            image: A PIL image of any size.
            preprocessing: The model's rule, which gives the size and the interpolation.
            rng: The source of all randomness.

        Returns:
            The pixels in uint8, size × size × 3.
        """
        image = reduce_large(image, preprocessing.size, preprocessing.revision)
        width, height = image.size
        view = image.size if preprocessing.resize == "squash" else (min(image.size),) * 2
        area, aspect, across, down, mirror = rng.random(5).tolist()
        scale = math.sqrt(self.min_area + area * (1 - self.min_area))
        stretch = self.max_aspect ** (aspect - 0.5)
        spare_x, spare_y = (
            max(width - view[0] * scale * stretch, 0),
            max(height - view[1] * scale / stretch, 0),
        )
        box = (
            across * spare_x,
            down * spare_y,
            width - (1 - across) * spare_x,
            height - (1 - down) * spare_y,
        )
        return preprocessing.resample(image, box, flip=self.flip and mirror < 0.5)
