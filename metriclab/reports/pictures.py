"""The queries that a run shows, with their neighbours: choosing, storing and drawing them.

docs/reports.md describes `pictures.json`.
"""

import base64
import io
import json
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import groupby

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from metriclab.data.samples import Samples
from metriclab.errors import InputError
from metriclab.reports import colours
from metriclab.reports.rankings import Rankings, task_of, without_junk
from metriclab.runs.folder import RunFolder, read_json
from metriclab.storage import atomic_write

FORMAT = 1
FILE = "pictures.json"
KINDS = ("best", "typical", "worst")

_OF_EACH_KIND = 4
_NEIGHBOURS = 8
_THUMBNAIL = 112  # pixels along the longer side, at most
_TILE = 80  # pixels a side, as drawn
_MAX_MULTIPLICATIONS = 3e9


@dataclass(frozen=True)
class Thumbnail:
    """A small copy of a query or a neighbour, stored with its label."""

    path: str
    label: str
    distance: float  # Euclidean, from the query, with both embeddings at length 1
    jpeg: str  # in base64

    @property
    def similarity(self) -> float:
        """The cosine, as a search prints it."""
        return 1 - self.distance**2 / 2


@dataclass(frozen=True)
class Example:
    """One query with its nearest neighbours. `kind` is one of `KINDS`."""

    kind: str
    map_at_r: float
    relevant: int  # the query's number of positives
    query: Thumbnail
    neighbours: list[Thumbnail]


@dataclass(frozen=True)
class Pictures:
    """The content of `pictures.json`."""

    ranked: int  # the number of queries that the examples were chosen from
    examples: list[Example]


def save_pictures(
    folder: RunFolder,
    queries: Samples,
    query_embeddings: np.ndarray,
    gallery: Samples | None = None,
    gallery_embeddings: np.ndarray | None = None,
) -> None:
    """Store the best, typical and worst queries by MAP@R, so that reports never need the data."""
    queries = without_junk(replace(queries, vectors=query_embeddings))
    gallery = None if gallery is None else without_junk(replace(gallery, vectors=gallery_embeddings))
    task = task_of(queries, gallery)
    rankings = Rankings.of(task, _NEIGHBOURS, _MAX_MULTIPLICATIONS)
    found = queries if gallery is None else gallery
    jpeg = cache(_jpeg)

    def thumbnail(samples: Samples, row: int, distance: float) -> Thumbnail:
        return Thumbnail(
            str(samples.paths[row]), str(samples.labels[row]), round(distance, 4), jpeg(samples, row)
        )

    examples = []
    for kind, position in _choose(rankings.map_at_r, task.labels[rankings.queries]):
        query, rows = rankings.queries[position], [row for row in rankings.neighbours[position] if row >= 0]
        distances = np.linalg.norm(task.gallery[rows] - task.queries[query], axis=1).tolist()
        neighbours = [thumbnail(found, row, distance) for row, distance in zip(rows, distances, strict=True)]
        score, relevant = float(rankings.map_at_r[position]), int(task.relevant[query])
        examples.append(Example(kind, score, relevant, thumbnail(queries, query, 0.0), neighbours))
    with atomic_write(folder.path / FILE) as path:
        path.write_text(json.dumps({"format": FORMAT} | asdict(Pictures(len(rankings.queries), examples))))


def read_pictures(folder: RunFolder) -> Pictures | None:
    """What `save_pictures` stored, or None for a run without pictures."""
    if not (path := folder.path / FILE).is_file():
        return None
    stored, examples = read_json(path, FORMAT), []
    try:
        for example in stored["examples"]:
            query, *neighbours = (Thumbnail(**each) for each in (example["query"], *example["neighbours"]))
            examples.append(Example(**example | {"query": query, "neighbours": neighbours}))
        return Pictures(stored["ranked"], examples)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it for a report without it.") from error


def _choose(scores: np.ndarray, labels: np.ndarray) -> list[tuple[str, int]]:
    """Positions in `scores` for each kind: none twice, and of different classes where there are enough."""
    order = np.argsort(-scores, kind="stable")
    from_middle = np.argsort(np.abs(np.arange(len(order)) - len(order) // 2), kind="stable")
    count = min(_OF_EACH_KIND, len(order) // len(KINDS)) or 1
    chosen: dict[int, str] = {}
    for kind, positions in [("best", order), ("worst", order[::-1]), ("typical", order[from_middle])]:
        # Only the first tenth may stand in for a repeated class, so that each still deserves its name.
        free = [each for each in positions.tolist() if each not in chosen][: max(count, len(order) // 10)]
        firsts = set(np.unique(labels[free], return_index=True)[1].tolist())
        for index in sorted(sorted(range(len(free)), key=lambda index: index not in firsts)[:count]):
            chosen[free[index]] = kind
    return [(kind, position) for kind in KINDS for position in chosen if chosen[position] == kind]


def _jpeg(samples: Samples, row: int) -> str:
    image, file = samples.image(row), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.info.clear()  # a photo's comments and colour profile would go into the file
    image.save(file, "JPEG", quality=80, optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def retrieval_picture(folder: RunFolder) -> Image.Image | None:
    """Draw a run's best, typical and worst queries beside their nearest neighbours.

    It reads the thumbnails that the run stored, so the data set need not be present.

    Args:
        folder: The run, as `RunFolder(path)`.

    Returns:
        A Pillow image, or None for a run without pictures, such as one on vectors.

    Raises:
        InputError: If the run's `pictures.json` is damaged, or from a newer release.
    """
    if (pictures := read_pictures(folder)) is None:
        return None
    kinds = {kind: list(alike) for kind, alike in groupby(pictures.examples, lambda shown: shown.kind)}
    margin, heading, pitch = 16, 28, _TILE + 8
    columns = 1 + max(len(example.neighbours) for example in pictures.examples)
    height = margin + sum(heading + pitch * len(examples) for examples in kinds.values())
    picture = Image.new("RGB", (3 * margin + pitch * columns - 8, height), "white")
    draw, font, top = ImageDraw.Draw(picture), ImageFont.load_default(14), margin // 2
    draw.text((2 * margin + pitch, top + 6), "Nearest neighbours, in order", colours.MUTED, font)
    for kind, examples in kinds.items():
        draw.text((margin, top + 6), kind.capitalize(), colours.INK, font)
        top += heading
        for example in examples:
            picture.paste(_tile(example.query, None), (margin, top))
            for position, shown in enumerate(example.neighbours, 1):
                tile = _tile(shown, shown.label == example.query.label)
                picture.paste(tile, (2 * margin + pitch * position, top))
            top += pitch
    return picture


def _tile(shown: Thumbnail, correct: bool | None) -> Image.Image:
    """A framed thumbnail. A tick or a cross says what the colour says, for those who cannot tell it."""
    smooth = 3  # Pillow draws lines without anti-aliasing
    full, frame, badge = _TILE * smooth, 3 * smooth, 17 * smooth
    colour = {None: colours.INK, True: colours.RIGHT, False: colours.WRONG}[correct]
    image = Image.open(io.BytesIO(base64.b64decode(shown.jpeg)), formats=["JPEG"])
    tile = ImageOps.expand(ImageOps.pad(image, (full - 2 * frame,) * 2, color="white"), frame, colour)
    if correct is not None:
        draw = ImageDraw.Draw(tile)
        draw.rectangle((0, 0, badge, badge), colour)
        tick, cross = [[(4, 9), (7, 12), (13, 5)]], [[(5, 5), (12, 12)], [(12, 5), (5, 12)]]
        for stroke in tick if correct else cross:
            draw.line([(x * smooth, y * smooth) for x, y in stroke], "white", 2 * smooth, "curve")
    return tile.reduce(smooth)
