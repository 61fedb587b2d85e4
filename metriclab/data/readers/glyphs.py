"""A data set that needs no download: characters drawn from the fonts that matplotlib ships."""

import math
import re
import unicodedata
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from metriclab.cache.files import cached_folder
from metriclab.data.readers.folder import read_folder
from metriclab.data.samples import Samples
from metriclab.errors import InputError

VERSION = 3  # of the drawing; raise it with any change to the pictures
SIZE = 32
FAMILIES = (
    ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSans-BoldOblique"),
    ("DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic", "DejaVuSerif-BoldItalic"),
    ("DejaVuSansMono", "DejaVuSansMono-Bold", "DejaVuSansMono-Oblique", "DejaVuSansMono-BoldOblique"),
    ("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "STIXGeneralBolIta"),
)
MIN_FONTS = 12
MAX_LIKENESS = 0.88  # the correlation above which two characters count as one shape


def read_glyphs(classes: int = 300, per_class: int = 14, seed: int = 0) -> Samples:
    """Draw a small data set of distorted characters (`data=glyphs`), or find it in the cache.

    Args:
        classes: The number of characters, 2 or more. The default is 300.
        per_class: The number of pictures of each, from 2 to 1,000. The default is 14.
        seed: Chooses the fonts and the distortions. The default is 0.

    Returns:
        Grey pictures of 32 × 32 pixels, labelled by their character, with no split of their own.

    Raises:
        InputError: A number is out of range, or the fonts have too few distinct characters.
    """
    if classes < 2 or not 2 <= per_class <= 1000 or seed < 0:
        raise InputError(
            "Glyphs need 2 or more classes, 2 to 1000 per_class and a seed of 0 or more, "
            f"not {classes}, {per_class} and {seed}."
        )
    draw = partial(_draw, classes=classes, per_class=per_class, seed=seed)
    return read_folder(cached_folder("glyphs", f"v{VERSION}-{classes}x{per_class}-seed{seed}", draw))


def _draw(folder: Path, classes: int, per_class: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for character, fonts in _characters(classes).items():
        target = folder / f"U+{ord(character):04X} {unicodedata.name(character).lower()}"
        target.mkdir(parents=True)
        for number, font in enumerate(np.resize(rng.permutation(len(fonts)), per_class)):
            _distort(_render(character, fonts[font]), rng).save(target / f"{number:02}.png", compress_level=1)


def _characters(count: int) -> dict[str, list[ImageFont.FreeTypeFont]]:
    """The first `count` characters that most fonts have and that look like no earlier one, and the fonts."""
    from matplotlib import get_data_path
    from matplotlib.ft2font import FT2Font

    files = {name: f"{get_data_path()}/fonts/ttf/{name}.ttf" for family in FAMILIES for name in family}
    fonts = {
        name: ImageFont.truetype(f, 40, layout_engine=ImageFont.Layout.BASIC) for name, f in files.items()
    }
    codes = {name: set(FT2Font(file).get_charmap()) for name, file in files.items()}
    references = [name for family in FAMILIES[:2] for name in family[:3]]
    chosen: dict[str, list[ImageFont.FreeTypeFont]] = {}
    shapes = np.zeros((len(references), 0, 16 * 16), np.float32)
    for code in sorted(set.intersection(*(codes[name] for name in references))):
        character = chr(code)
        having = [fonts[name] for name in fonts if code in codes[name]]
        # Accented letters and ligatures decompose. Marks, spaces and box drawing make poor pictures.
        plain = not unicodedata.decomposition(character) and not 0x2500 <= code < 0x25A0
        category = unicodedata.category(character)
        if len(having) < MIN_FONTS or not plain or category not in ("Lu", "Ll", "Lo", "Nd", "Sc", "Sm", "So"):
            continue
        if re.search("SMALL CAPITAL|CYRILLIC SMALL", unicodedata.name(character)):
            continue  # capitals in a smaller size
        shape = np.stack([_shape(_render(character, fonts[name])) for name in references])
        if (shapes @ shape[:, :, None]).max(initial=0) < MAX_LIKENESS:
            chosen[character] = having
            shapes = np.concatenate([shapes, shape[:, None]], axis=1)
        if len(chosen) == count:
            return chosen
    raise InputError(f"The fonts have {len(chosen)} distinct characters, not {count}. Ask for fewer classes.")


def _render(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    """White ink on black, centred in the smallest square that holds it."""
    canvas = Image.new("L", (96, 96))
    ImageDraw.Draw(canvas).text((20, 20), character, fill=255, font=font)
    x0, y0, x1, y1 = canvas.getbbox() or (0, 0, 1, 1)
    side = max(x1 - x0, y1 - y0)
    x, y = (x0 + x1 - side) // 2, (y0 + y1 - side) // 2
    return canvas.crop((x, y, x + side, y + side))


def _shape(ink: Image.Image) -> np.ndarray:
    """A unit vector whose dot product with another is the correlation of the two pictures."""
    pixels = np.asarray(ink.resize((16, 16), Image.Resampling.BILINEAR), np.float32).ravel()
    pixels -= pixels.mean()
    return pixels / max(float(np.linalg.norm(pixels)), 1)


def _distort(ink: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Scale, turn, shear and move the ink, and print it in a random grey on another."""
    angle, shear = rng.uniform(-0.3, 0.3), rng.uniform(-0.15, 0.15)
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    # Drawn at twice the size and then reduced, since an affine transform does not antialias.
    matrix = rotation @ [[1, shear], [0, 1]] * ink.width / (2 * SIZE * rng.uniform(0.55, 0.8, size=2))
    offset = ink.width / 2 - matrix @ (SIZE + rng.uniform(-8, 8, size=2))
    coefficients = np.column_stack([matrix, offset]).ravel().tolist()
    moved = ink.transform(
        (2 * SIZE, 2 * SIZE), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    )
    paper, pen = rng.uniform(160, 255), rng.uniform(0, 90)
    pixels = paper + (pen - paper) / 255 * np.asarray(moved.reduce(2)) + rng.normal(0, 4, (SIZE, SIZE))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
