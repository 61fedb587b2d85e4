"""Finds duplicates and near-duplicates: repeated rows, equal bytes, and resized or recompressed files.

Each picture's perceptual hash (phash) is its 8 × 8 grey levels. A k-d tree pairs up close hashes, and
thumbnails confirm each pair. No model is involved, so all models share one split.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import PIL
from PIL import Image

from metriclab.cache.files import read_cached, write_cached
from metriclab.cache.folders import cache_dir
from metriclab.data.decoding import FORMATS, open_image
from metriclab.data.samples import Samples, factorize

VERSION = 1  # raise it with any change to what counts as a copy
PHASH_SIDE, THUMBNAIL_SIDE = 8, 64  # pixels a side
NEIGHBOURS = 8  # compared with each picture in one round


def in_threads(function: Callable[[Any], Any], items: Any) -> Iterator[Any]:
    """`function` of each of `items`. Threads will do, since Pillow and hashlib let go of the interpreter."""
    from joblib import cpu_count

    length = min(max(len(items) // (8 * cpu_count()), 1), 16)
    chunks = (items[start : start + length] for start in range(0, len(items), length))
    with ThreadPoolExecutor(cpu_count()) as pool:
        yield from chain.from_iterable(pool.map(lambda chunk: list(map(function, chunk)), chunks))


def perceptual_hash(image: Image.Image) -> bytes:
    """The perceptual hash of `image`: its grey levels at `PHASH_SIDE` pixels a side."""
    return image.convert("L").resize((PHASH_SIDE, PHASH_SIDE), Image.Resampling.BILINEAR).tobytes()


def hashes(values: Iterable[str | bytes]) -> np.ndarray:
    """A 64-bit number for each of `values`, the same on every machine."""
    encoded = (v.encode(errors="surrogatepass") if isinstance(v, str) else v for v in values)
    return np.frombuffer(b"".join(hashlib.blake2b(v, digest_size=8).digest() for v in encoded), "<u8")


def content_hashes(samples: Samples) -> np.ndarray:
    """For each row of `samples`, a hash of its vector, or of its file's bytes and its box."""
    if samples.vectors is not None:
        return hashes((row + 0).tobytes() for row in samples.vectors)  # adding 0 turns -0.0 into 0.0
    paths = samples.paths.tolist()
    digests = paths if samples.digests is None else samples.digests.tolist()
    return hashes(f"{digest or paths[row]} {samples.box(row)}" for row, digest in enumerate(digests))


def picture_hashes(samples: Samples, phashes: np.ndarray | None) -> np.ndarray:
    """As `content_hashes`, but from the `phashes`, so that many survive resizing and recompression."""
    if phashes is None:
        return content_hashes(samples)
    coefficients = _dct(phashes)
    signs = np.packbits(coefficients > 0, axis=1).view("<u8")[:, 0]
    detailed = (np.abs(coefficients) > 0.1).sum(1) >= 40  # plainer pictures would share their signs by chance
    return np.where(detailed, signs, content_hashes(samples))


def component_ids(count: int, links: np.ndarray) -> np.ndarray:
    """For each of `count` items, the first one that a chain of `links` (2 × L) joins it to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return first_occurrences(connected_components(graph, directed=False)[1])


def first_occurrences(values: np.ndarray) -> np.ndarray:
    """For each of `values`, the index of the first that equals it."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return firsts[inverse]


def first_in_group(groups: np.ndarray) -> np.ndarray:
    """For each row, the first row of its group. A blank is a group of one."""
    return np.where(groups == "", np.arange(len(groups)), first_occurrences(factorize(groups)[1]))


def find_originals(samples: Samples, phashes: np.ndarray | None) -> np.ndarray:
    """For each row of `samples`, the first row with the same picture. Vectors have no `phashes`."""
    contents = content_hashes(samples)
    originals = first_occurrences(contents)
    if phashes is None or samples.digests is None:
        return originals
    folder = cache_dir("checked", f"v{VERSION}-pillow{PIL.__version__}")
    path = folder / f"{hashlib.sha256(contents.tobytes()).hexdigest()[:32]}.copies"
    if (cached := read_cached(path)) is not None:
        links = np.frombuffer(cached, "<i8").reshape(2, -1)
    else:
        links = _confirmed_links(samples, np.unique(originals[samples.digests != ""]), phashes)
        write_cached(path, links.astype("<i8").tobytes())
    return component_ids(len(samples), links)[originals]


def merged_groups(samples: Samples) -> np.ndarray | None:
    """The groups of checked `samples`, with the copies of a picture in one. A benchmark keeps its own."""
    rows, groups = np.arange(len(samples)), samples.groups
    if samples.originals is None or samples.benchmark:
        return groups
    originals = first_occurrences(samples.originals)
    if (originals == rows).all():
        return groups
    groups = np.full(len(rows), "") if groups is None else groups
    # A group of several classes, such as a camera's, is too large to join another. The copy moves instead.
    wide = np.isin(groups, groups[samples.labels != samples.labels[first_in_group(groups)]])
    last = rows.copy()
    np.maximum.at(last, originals[groups != ""], rows[groups != ""])
    groups = np.where(wide, groups[last[originals]], groups)
    units = component_ids(len(rows), np.hstack([[rows, originals], [rows, first_in_group(groups)]]))
    has_copies = np.isin(units, units[originals != rows])
    return np.where(has_copies, np.strings.add("copies ", units.astype("U9")), groups)


def _dct(phashes: np.ndarray) -> np.ndarray:
    """Each hash's cosine transform, lowest frequencies first. Distances are RMS grey levels."""
    from scipy.fft import dctn

    coefficients = (
        dctn(phashes.reshape(-1, PHASH_SIDE, PHASH_SIDE).astype(np.float32), axes=(1, 2), norm="ortho")
        / PHASH_SIDE
    )
    order = np.add.outer(np.arange(PHASH_SIDE), np.arange(PHASH_SIDE)).argsort(axis=None, kind="stable")
    return np.ascontiguousarray(coefficients.reshape(-1, PHASH_SIDE**2)[:, order])


def _confirmed_links(samples: Samples, rows: np.ndarray, phashes: np.ndarray) -> np.ndarray:
    """Pairs of `rows` that are copies, as 2 × L."""
    from joblib import cpu_count
    from scipy.spatial import KDTree

    coefficients, links = _dct(phashes), np.zeros((2, 0), int)
    thumbnail = lru_cache(20_000)(lambda row: _Thumbnail.of(samples, row))
    # Many copies crowd each other's neighbours, so the sets that a round has found meet again in the next.
    while len(rows) > 1:
        coarse = coefficients[rows, :15]
        near = KDTree(coarse).query(coarse, NEIGHBOURS + 1, distance_upper_bound=2.5, workers=cpu_count())[1]
        ours, ranks = np.nonzero((near < len(rows)) & (near != np.arange(len(rows))[:, None]))
        pairs = np.unique(np.sort([rows[ours], rows[near[ours, ranks]]], axis=0), axis=1)
        found = pairs[
            :, list(in_threads(lambda pair: thumbnail(pair[0]).matches(thumbnail(pair[1])), pairs.T))
        ]
        links = np.hstack([links, found])
        rows = np.unique(component_ids(len(samples), links)[found])
    return links


class _Thumbnail(NamedTuple):
    grey: Image.Image
    colours: np.ndarray  # coarse, because JPEG keeps little of them
    size: tuple[int, int]  # of the picture
    noise: float  # the error, in grey levels, that its file's compression leaves in a thumbnail

    @classmethod
    def of(cls, samples: Samples, row: int) -> "_Thumbnail":
        path = samples.root / samples.paths[row]
        image = open_image(path, samples.box(row))  # not its reduced copy, which depends on the model
        small = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.LANCZOS).convert("YCbCr")
        colours = np.asarray(small.resize((4, 4), Image.Resampling.BILINEAR), np.float32)[..., 1:]
        with Image.open(path, formats=FORMATS) as file:
            if tables := getattr(file, "quantization", None):  # JPEG's; only its low frequencies matter
                noise = 0.07 * np.reshape(tables[min(tables)], (8, 8))[:3, :3].mean()
            else:
                noise = 0 if file.format in ("PNG", "BMP", "PPM", "TIFF") else 1.5
        return cls(small.getchannel("Y"), colours, image.size, noise)

    def matches(self, other: "_Thumbnail") -> bool:
        """Whether the two differ, overall and at every spot, by no more than resizing and compression do."""
        side = min(max(min(*self.size, *other.size) // 3, 4), THUMBNAIL_SIDE)
        ours, theirs = (
            np.asarray(grey.resize((side, side), Image.Resampling.BILINEAR), np.float32)
            for grey in (self.grey, other.grey)
        )
        allowed = min(0.5 + np.hypot(self.noise, other.noise) + 1.5 * (self.size != other.size), 3)
        allowed = min(allowed, ours.std() / 4)  # plain pictures have little to agree in
        error = np.abs(ours - theirs)
        return bool(
            np.sqrt(np.mean(error**2)) <= allowed
            and error.max() <= 5 * allowed
            and np.abs(self.colours - other.colours).max() <= 3 * allowed
        )
