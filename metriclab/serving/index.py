"""An index that is open for searching."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from metriclab.data.decoding import Box
from metriclab.errors import InputError
from metriclab.messages import counted
from metriclab.paths import require_index
from metriclab.range_checks import require_count
from metriclab.serving import editing
from metriclab.serving.confidence import confidence_of
from metriclab.serving.embeddings import Embeddings
from metriclab.serving.index_file import IndexFile
from metriclab.serving.model import Model
from metriclab.serving.neighbours import NEIGHBOURS, Neighbours, can_use_faiss, exclude_self
from metriclab.serving.queries import embed_queries
from metriclab.serving.thresholds import FALSE_MATCH_RATE, Threshold
from metriclab.serving.writing import Contents, rewrite, write_lock

if TYPE_CHECKING:
    from metriclab.data.samples import Samples

NEAR_DUPLICATE = 0.95
_LOCK_TIMEOUT = 30  # seconds that a change waits for another writer


@dataclass(frozen=True)
class Match:
    """A photo of the index that a search found.

    Attributes:
        path: The photo's path, or the name that it was added under.
        label: Its label, or "" if it has none.
        similarity: Its cosine similarity to the query, from -1 to 1.
        box: The part of the photo that was embedded, as (x0, y0, x1, y1) in pixels, or None for all of it.
    """

    path: str
    label: str
    similarity: float
    box: Box | None = None


@dataclass(frozen=True)
class Result:
    """What `Index.search` found for one query.

    Attributes:
        query: The query's path or, if it has none, its position, as in "image 0".
        label: The best match's label, or None if that match is below the threshold ("no match").
        matches: The nearest photos, best first, whether or not they reach the threshold.
        nearest: The best match's label, even if it is below the threshold.
        confidence: The chance that `nearest` is right, or None if there was nothing to calibrate on.
    """

    query: str
    label: str | None
    matches: list[Match]
    nearest: str = ""
    confidence: float | None = None


@dataclass(frozen=True)
class Suspect:
    """A photo that may be mislabelled, since all its nearest neighbours have other labels.

    Attributes:
        path: The photo's path.
        label: The label that it has in the index.
        neighbours: Its nearest photos, best first.
    """

    path: str
    label: str
    neighbours: list[Match]


class Index:
    """A gallery of photos to search, in one file that holds the model too.

    `update_index` and `metriclab index` make the file. `len(index)` is the number of photos. Threads may
    share one index.

    Args:
        path: The index file. What other processes write to it later counts only after `reload`.
        device: Where queries are embedded, as for `load`. The default is "auto".
        precision: As for `load`. The default is the index's own. An index that was made in int8 is searched
            only in int8, and no other one is.

    Raises:
        InputError: The file is missing, damaged or no index, or the precision does not fit it.
    """

    def __init__(self, path: str | Path, device: str = "auto", precision: str | int | None = None) -> None:
        self._file = IndexFile(require_index(path).resolve())
        self._name, self._hardware, self._lock = path, (device, precision), threading.RLock()
        if precision and (precision == "int8") != (self._file.header.precision == "int8"):
            raise InputError(
                f"{path} was made and calibrated in {self._file.header.precision}, so it cannot be "
                f"searched in {precision}. Leave the precision out, or make the index again with it."
            )

    def __len__(self) -> int:
        return len(self._file)

    def __str__(self) -> str:
        how, codec = "exact search", self._file.codec
        if self.recall is not None:
            how = f"approximate search, measured to find {self.recall:.1%} of the {NEIGHBOURS} nearest"
        stored = "" if codec.is_lossless else f" as {codec}"
        return f"{self._name}: {counted(len(self), 'photo')}{stored}, {how}."

    @cached_property
    def model(self) -> Model:
        """The model that made the index, and that embeds its queries."""
        return self._file.model(*self._hardware)

    @property
    def recall(self) -> float | None:
        """The measured fraction of the 10 nearest that a search finds, or None if the search is exact."""
        return self._file.gallery.recall if can_use_faiss() else None

    @property
    def costs(self) -> list[str]:
        """The accuracy that int8, fewer dimensions or smaller codes were measured to lose, in sentences."""
        return self._file.header.costs

    def threshold(self, false_match_rate: float = FALSE_MATCH_RATE) -> Threshold | None:
        """The calibrated similarity below which a search says "no match".

        Args:
            false_match_rate: How often a thing that the index does not hold may get a label. The default is
                0.05.

        Returns:
            The threshold and its error rates, or None if there were no labelled photos to calibrate on.

        Raises:
            InputError: The rate does not lie between 0 and 1.
        """
        return self._file.threshold(false_match_rate)

    def search(
        self,
        queries: Any,
        k: int = 5,
        *,
        false_match_rate: float = FALSE_MATCH_RATE,
        threshold: float | None = None,
        exact: bool = False,
    ) -> list[Result]:
        """Find the most similar photos for each query, and predict its label.

        Args:
            queries: Whatever `Model.embed` takes; or this model's embeddings, as an N × `dim` array, as
                `Embeddings` or as their .npz file.
            k: The number of matches for each query. The default is 5.
            false_match_rate: How often a thing that the index does not hold may get a label. The default is
                0.05.
            threshold: The least similarity of a match, from -1 to 1, in place of the calibrated one.
            exact: Compare with every photo, even in an approximate index. The default is False.

        Returns:
            A result for each query, in their order. It is a list even for one query.

        Raises:
            InputError: A query cannot be read or is another model's embedding, or a value is out of range.
        """
        require_count("k", k, 1)
        file = self._file  # which another thread may replace meanwhile
        calibrated, curve = file.threshold(false_match_rate), file.header.confidence
        if threshold is None:
            threshold = calibrated.similarity if calibrated else -1.0
        else:
            _require_similarity("threshold", threshold)
        photos, vectors = embed_queries(self.model, queries)
        results = []
        for photo, scores, rows in zip(
            photos, *file.search(file.codec.query(vectors), int(k), exact), strict=True
        ):
            best, *_ = matches = _matches(file, scores, rows)
            label = best.label if best.similarity >= threshold else None
            results.append(
                Result(
                    photo.name, label, matches, best.label, curve and confidence_of(best.similarity, *curve)
                )
            )
        return results

    def add(self, photos: Any, labels: str | Sequence[str] | None = None, paths: Any = None) -> list[str]:
        """Store photos in the index's file. Later updates from its source keep them.

        Args:
            photos: Whatever `search` takes. One that the index holds under the same path is replaced.
            labels: One for all, or one for each. By default only a folder, a CSV or `Embeddings` give any.
            paths: What to call each. By default a file goes by its path, and pixels or vectors by a hash.

        Returns:
            Each photo's path in the index, as `remove` takes it and a `Match` gives it.

        Raises:
            InputError: A photo cannot be read, the lengths differ, or another process keeps the file locked.
        """
        found = embed_queries(self.model, photos)
        with self._changing() as file:
            return editing.add(file, self.model, *found, labels, paths)

    def remove(self, paths: Any) -> None:
        """Drop photos from the index's file. Later updates from its source leave them out.

        Args:
            paths: One or many paths, as `add` returned them or a `Match` gives them.

        Raises:
            InputError: A path is not in the index, or no photo would be left. Nothing is removed then.
        """
        with self._changing() as file:
            editing.remove(file, self.model, paths)

    def calibrate(self, queries: "str | Path | Samples | Embeddings") -> None:
        """Set the threshold and the confidence from your own queries, and store them in the index's file.

        Args:
            queries: 19 or more labelled photos like those that will be searched for, as a folder, a CSV,
                what `Model.read` returned, or `Embeddings` or their file. A label that the index lacks marks
                a thing that should get no match.

        Raises:
            InputError: The queries are too few, or none of their labels is in the index.
        """
        photos = editing.embed_labelled(self.model, queries)
        with self._changing() as file:
            contents = replace(Contents.of(file), queries=photos)
            editing.require_enough((entry.label for entry in contents.entries), photos)
            rewrite(file, self.model, contents)

    def upgrade(self) -> None:
        """Write the index in the newest format, in which it is searched without PyTorch."""
        with self._changing() as file:
            rewrite(file, self.model, Contents.of(file))

    def reload(self) -> None:
        """Take in what other processes have written. Searches that are under way end as they began.

        Raises:
            InputError: The file is gone or damaged, or now holds another model or precision.
        """
        with self._lock:
            file = IndexFile(require_index(self._file.path))
            if file.identity != self._file.identity:
                raise InputError(f"{self._name} now holds another model or precision. Open a new Index.")
            self._file = file

    def duplicates(self, similarity: float = NEAR_DUPLICATE) -> list[list[Match]]:
        """Find the sets of near-duplicate photos in the index.

        Args:
            similarity: Each photo of a set is at least this similar to another. The default is 0.95.

        Returns:
            The sets, the most similar first. A match's `similarity` is that to its own nearest neighbour.

        Raises:
            InputError: The similarity does not lie from -1 to 1.
        """
        from metriclab.data.duplicates import component_ids

        _require_similarity("similarity", similarity)
        file = self._file
        own, (scores, rows) = _neighbours(file, NEIGHBOURS)
        close = scores >= similarity - 1e-6  # a copy's similarity can round to just under 1
        members = component_ids(len(own), np.array([close.nonzero()[0], own.searchsorted(rows[close])]))
        sets: dict[int, list[Match]] = {}
        for at in np.flatnonzero(close.any(axis=1)).tolist():
            sets.setdefault(members[at], []).extend(_matches(file, scores[at, :1], own[[at]]))
        found = [matches for matches in sets.values() if len(matches) > 1]
        return sorted(found, key=lambda matches: -max(match.similarity for match in matches))

    def suspects(self, k: int = 5) -> list[Suspect]:
        """Find the photos that may be mislabelled, since their nearest neighbours all have other labels.

        Args:
            k: The number of neighbours that are asked, from 1 to 100. The default is 5.

        Returns:
            The suspects, first those whose neighbours agree on one label.

        Raises:
            InputError: `k` is out of range.
        """
        require_count("k", k, 1, 100)
        file, found = self._file, []
        own, (scores, rows) = _neighbours(file, int(k))
        labels = np.array([file.entry(row).label for row in own.tolist()])
        near = labels[own.searchsorted(rows)]
        other = (near != labels[:, None]) & (near != "")
        for at in np.flatnonzero((labels != "") & other.all(axis=1) & other.any(axis=1)).tolist():
            (photo,) = _matches(file, np.ones(1), own[[at]])
            found.append(Suspect(photo.path, photo.label, _matches(file, scores[at], rows[at])))
        return sorted(
            found, key=lambda s: (len({n.label for n in s.neighbours}), -s.neighbours[0].similarity)
        )

    @contextmanager
    def _changing(self) -> Iterator[IndexFile]:
        with self._lock, write_lock(self._file.path, _LOCK_TIMEOUT):
            self.reload()
            yield self._file
            self.reload()


def _neighbours(file: IndexFile, k: int) -> tuple[np.ndarray, Neighbours]:
    """The row of each photo, and its nearest others."""
    own, vectors = file.rows(), file.codec.decode(file.codes())
    if file.codec.codes == "int8":  # so that a copy's similarity is 1, whatever rounding did to its length
        vectors /= np.vecdot(vectors, vectors)[:, None]
    return own, exclude_self(file.search(vectors, k + 1), own)


def _matches(file: IndexFile, scores: np.ndarray, rows: np.ndarray) -> list[Match]:
    return [
        Match(file.path_of(entry), entry.label, max(min(score, 1.0), -1.0), entry.box)
        for entry, score in zip(map(file.entry, rows.tolist()), scores.tolist(), strict=True)
    ]


def _require_similarity(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and abs(float(value)) <= 1):
        raise InputError(f"The {name} is a cosine, so it must lie from -1 to 1, not {value!r}.")
