"""An index that is open for searching."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from metriclab.data.decoding import Box
from metriclab.errors import InputError
from metriclab.evaluation import nearest
from metriclab.models.precision import Precision
from metriclab.ranges import require_count
from metriclab.serving.calibration import FALSE_MATCH_RATE, Threshold
from metriclab.serving.embeddings import Embeddings, is_npz
from metriclab.serving.index_file import IndexFile
from metriclab.serving.model import Model
from metriclab.serving.partition import NEIGHBOURS, others_first
from metriclab.serving.photos import as_photos

NEAR_DUPLICATE = 0.95


@dataclass(frozen=True)
class Match:
    path: str
    label: str  # "" if the photo has none
    similarity: float
    box: Box | None = None


@dataclass(frozen=True)
class Result:
    query: str
    label: str | None  # the best match's, or None for no match
    matches: list[Match]  # best first, whether or not they reach the threshold


@dataclass(frozen=True)
class Suspect:
    path: str
    label: str
    neighbours: list[Match]


class Index:
    """Holds all that a search needs, the model included. Threads may share one."""

    def __init__(self, path: str | Path, device: str = "auto", precision: Precision = 32) -> None:
        self._file = IndexFile(Path(path).expanduser())
        self._cells, self._root = self._file.cells, self._file.root
        self._device, self._precision = device, precision

    def __len__(self) -> int:
        return len(self._cells)

    def __str__(self) -> str:
        how = "exact search"
        if self.recall is not None:
            how = f"approximate search, measured to find {self.recall:.1%} of the {NEIGHBOURS} nearest"
        return f"{self._file.path}: {len(self):,} photo{'s' * (len(self) > 1)}, {how}."

    @cached_property
    def model(self) -> Model:
        return self._file.model(self._device, self._precision)

    @property
    def recall(self) -> float | None:
        """The measured share of the 10 nearest that a search finds, or None if the search is exact."""
        return self._cells.recall

    def threshold(self, false_match_rate: float = FALSE_MATCH_RATE) -> Threshold | None:
        """None if neither the run nor the index had labelled photos to calibrate on."""
        return self._file.calibration.threshold(false_match_rate)

    def search(
        self,
        queries: Any,
        k: int = 5,
        *,
        false_match_rate: float = FALSE_MATCH_RATE,
        threshold: float | None = None,
        exact: bool = False,
    ) -> list[Result]:
        """The `k` most similar photos for each query, and the label that they suggest.

        Args:
            queries: Whatever `Model.embed` takes, or this model's `Embeddings`, or their file.
            false_match_rate: How often something that the index does not hold may be given a label.
            threshold: The least similarity of a match, in place of the calibrated one.
            exact: Compare with every photo, by NumPy alone, even in an approximate index.
        """
        require_count("k", k, 1)
        calibrated = self.threshold(false_match_rate)
        if threshold is None:
            threshold = calibrated.similarity if calibrated else -1.0
        _require_similarity("threshold", threshold)
        names, vectors = self._embed(queries)
        if exact and names:
            scores, rows = nearest(vectors, self._cells.rows(), k, route="dense")
        else:
            scores, rows = self._cells.search(vectors, int(k))
        return [
            Result(name, matches[0].label if matches[0].similarity >= threshold else None, matches)
            for name, matches in zip(names, map(self._matches, rows, scores), strict=True)
        ]

    def duplicates(self, similarity: float = NEAR_DUPLICATE) -> list[list[Match]]:
        """Sets of photos in which each is at least this similar to another, as its `similarity` says."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        _require_similarity("similarity", similarity)
        scores, rows = self._neighbours(NEIGHBOURS)
        close = scores >= similarity - 1e-6  # a copy's similarity can round to just under 1
        links = coo_array((np.ones(close.sum()), (close.nonzero()[0], rows[close])), shape=(len(self),) * 2)
        members = connected_components(links, directed=False)[1]
        sets: dict[int, list[Match]] = {}
        for row in np.flatnonzero(close.any(axis=1)).tolist():
            sets.setdefault(members[row], []).append(self._match(row, scores[row, 0]))
        found = [matches for matches in sets.values() if len(matches) > 1]
        return sorted(found, key=lambda matches: -max(match.similarity for match in matches))

    def suspects(self, k: int = 5) -> list[Suspect]:
        """Photos whose `k` nearest all carry another label, first those whose neighbours agree on one."""
        require_count("k", k, 1, 100)
        scores, rows = self._neighbours(int(k))
        labels = np.array([entry.label for entry in self._file.entries])
        other = (labels[rows] != labels[:, None]) & (labels[rows] != "")
        found = []
        for row in np.flatnonzero((labels != "") & other.all(axis=1) & other.any(axis=1)).tolist():
            photo = self._match(row, 1)
            found.append(Suspect(photo.path, photo.label, self._matches(rows[row], scores[row])))
        return sorted(
            found, key=lambda s: (len({n.label for n in s.neighbours}), -s.neighbours[0].similarity)
        )

    def _embed(self, queries: Any) -> tuple[list[str], np.ndarray]:
        model = self.model
        if is_npz(queries):
            queries = model.embeddings_in(queries)
        if isinstance(queries, Embeddings):
            return queries.paths.tolist(), model.require_own(queries)
        if not model.takes_photos:
            vectors = model.embed(queries)
            return [f"row {row}" for row in range(len(vectors))], vectors
        photos = as_photos(queries, model.data_settings)
        return [photo.name for photo in photos], model.embed(photos)

    def _neighbours(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The similarities and rows of each photo's nearest others."""
        scores, rows = self._cells.search(self._cells.rows(), k + 1)
        order = others_first(rows, np.arange(len(self)))[:, :-1]
        return np.take_along_axis(scores, order, axis=1), np.take_along_axis(rows, order, axis=1)

    def _matches(self, rows: np.ndarray, scores: np.ndarray) -> list[Match]:
        return list(map(self._match, rows.tolist(), scores.tolist()))

    def _match(self, row: int, similarity: float) -> Match:
        entry = self._file.entries[row]
        path = str(self._root / entry.path) if entry.digest else entry.path
        return Match(path, entry.label, float(similarity), entry.box)


def _require_similarity(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and abs(float(value)) <= 1):
        raise InputError(f"The {name} is a cosine, so it must lie from -1 to 1, not {value!r}.")
