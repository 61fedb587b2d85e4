"""A picture of search results: one row for each query."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps

from metriclab.data.decoding import BrokenImage, open_image
from metriclab.errors import InputError
from metriclab.outputs import Kind, output_file
from metriclab.serving.index import Result
from metriclab.serving.photos import as_photos
from metriclab.storage import atomic_write

MOST_ROWS, MOST_COLUMNS = 50, 20
_SOFTWARE = "metriclab search --picture"
PICTURE = Kind("a picture from `metriclab search`", _SOFTWARE.encode(), (".png", ".jpg", ".jpeg", ".webp"))
_SIDE, _GAP, _LINE = 160, 8, 17
_INK, _FAINT, _FOUND, _NOT_FOUND = "#202020", "#707070", "#1a7f37", "#b3261e"


def save_picture(results: Sequence[Result], path: str | Path, queries: Any = None) -> None:
    """Draw search results as one picture, with a row for each query and its matches.

    It shows up to 50 queries with up to 20 matches each. A photo that is no longer at its path is grey.

    Args:
        results: What `Index.search` returned.
        path: A name that ends in .png, .jpg, .jpeg or .webp. A file there is replaced only if it is such a
            picture.
        queries: The queries as they were given to the search. Pass them if they were not paths of whole
            photos.

    Raises:
        InputError: There are no results, the name is wrong, or writing would replace another kind of file.
    """
    if not results:
        raise InputError("There are no results to draw.")
    photos = {name for result in results for name in (result.query, *(m.path for m in result.matches))}
    suffix, path = Path(path).suffix.lower(), output_file(path, PICTURE, photos)
    openers: list[Callable[[], Image.Image]] = [partial(open_image, result.query) for result in results]
    if queries is not None:
        openers = [photo.open for photo in as_photos(queries)]
    width, height = _SIDE + _GAP, _SIDE + 2 * _LINE + 2 * _GAP
    columns = min(max(len(result.matches) for result in results), MOST_COLUMNS)
    sheet = Image.new(
        "RGB", ((columns + 1) * width + 3 * _GAP, min(len(results), MOST_ROWS) * height + _GAP), "white"
    )
    for row, (result, query) in enumerate(zip(results[:MOST_ROWS], openers, strict=False)):
        top = _GAP + row * height
        verdict = ("no match", _NOT_FOUND) if result.label is None else (result.label or "match", _FOUND)
        _tile(sheet, _GAP, top, query, verdict, Path(result.query).name)
        for column, match in enumerate(result.matches[:columns], 1):
            heading = match.label, _FOUND if match.label == result.label else _INK
            note = f"{match.similarity:.3f}  {Path(match.path).name}"
            photo = partial(open_image, match.path, match.box)
            _tile(sheet, 3 * _GAP + column * width, top, photo, heading, note)
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _SOFTWARE
    with atomic_write(path) as scratch:
        sheet.save(scratch, Image.registered_extensions()[suffix], quality=90, exif=exif)


def _tile(
    sheet: Image.Image,
    left: int,
    top: int,
    photo: Callable[[], Image.Image],
    heading: tuple[str, str],
    note: str,
) -> None:
    pen = ImageDraw.Draw(sheet)
    pen.rectangle((left, top, left + _SIDE - 1, top + _SIDE - 1), "#eeeeee")
    try:
        image = ImageOps.contain(photo(), (_SIDE, _SIDE))
        sheet.paste(image, (left + (_SIDE - image.width) // 2, top + (_SIDE - image.height) // 2))
    except (BrokenImage, ValueError):  # the latter for a strip that would be less than a pixel wide
        pen.text((left + _SIDE // 2, top + _SIDE // 2), "photo not at hand", _FAINT, _font(), anchor="mm")
    for line, (text, colour) in enumerate([heading, (note, _FAINT)]):
        text = "".join(letter if letter.isprintable() else "?" for letter in text[:80])
        while pen.textlength(text, _font()) > _SIDE:
            text = text[:-2] + "…"
        pen.text((left, top + _SIDE + 3 + line * _LINE), text, colour, _font())


@cache
def _font() -> Any:
    # Pillow's own font has no accented letters. Importing matplotlib to ask for its folder would be slow.
    if not ((package := find_spec("matplotlib")) and package.origin):  # as in metriclab-search
        return ImageFont.load_default(12)
    return ImageFont.truetype(Path(package.origin).with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf", 12)
