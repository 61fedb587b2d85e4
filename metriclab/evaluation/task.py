"""A retrieval task: which gallery rows are positives for each query, and which are excluded."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np

from metriclab.data.cameras import DISTRACTORS, JUNK, camera_name
from metriclab.errors import InputError, unknown
from metriclab.evaluation.arrays import distinct_values, encode, refuse_rows
from metriclab.evaluation.distances import PairwiseDistances

Pairwise = TypeVar("Pairwise", bound=PairwiseDistances)
Index = Any  # any NumPy index


@dataclass(frozen=True)
class Groups:
    """A query never meets a gallery row of its own group. Leave-one-out puts each row in its own."""

    queries: np.ndarray
    gallery: np.ndarray
    camera_groups: "Groups | None" = None  # also excluded: rows with the query's label and camera

    @classmethod
    def of(cls, pairwise: PairwiseDistances, groups: Any = None, gallery_groups: Any = None) -> Self:
        return cls._of_codes(pairwise, _codes(pairwise, "groups", groups, gallery_groups, {}))

    @classmethod
    def _of_codes(cls, pairwise: PairwiseDistances, codes: np.ndarray) -> Self:
        """Groups from the result of `_codes`. A row with a negative code is a group of its own."""
        codes = np.unique(np.where(codes < 0, -1 - np.arange(len(codes)), codes), return_inverse=True)[1]
        return cls(*_split_codes(pairwise, codes.astype(np.int32)))

    def excludes(self, queries: Index, rows: Index = slice(None)) -> np.ndarray:
        """Whether each of the gallery's `rows` is left out for `queries`. The two are broadcast."""
        excluded = self.queries[queries] == self.gallery[rows]
        return excluded | self.camera_groups.excludes(queries, rows) if self.camera_groups else excluded

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many gallery rows are left out for each query."""
        return self.sizes_within(0, 0)

    def sizes_within(self, labels: Any, gallery_labels: Any) -> np.ndarray:
        """How many of each query's excluded rows have its label."""
        width = np.int64(2**31)  # above any group's code
        sizes = _occurrences(labels * width + self.queries, gallery_labels * width + self.gallery)
        if not (camera_groups := self.camera_groups):
            return sizes
        both = replace(self, camera_groups=None).sizes_within(camera_groups.queries, camera_groups.gallery)
        return sizes + camera_groups.sizes - both

    def take(self, queries: np.ndarray, rows: np.ndarray) -> "Groups":
        return Groups(
            self.queries[queries],
            self.gallery[rows],
            self.camera_groups and self.camera_groups.take(queries, rows),
        )


@dataclass(frozen=True)
class Task(Generic[Pairwise]):
    """The distances, with the encoded labels and exclusions that a ranking is scored against."""

    pairwise: Pairwise
    groups: Groups
    classes: list[Any]  # the labels as given; the arrays below hold positions in this list
    labels: np.ndarray
    gallery_labels: np.ndarray
    relevant: np.ndarray  # R: the number of positives for each query
    junk: np.ndarray  # labels that `without` is to take out before any ranking
    distractors: np.ndarray  # labels that are only ever negatives

    @classmethod
    def of(
        cls,
        pairwise: Pairwise,
        labels: Any,
        gallery_labels: Any,
        groups: Any,
        gallery_groups: Any,
        cameras: Any = None,
        gallery_cameras: Any = None,
        junk: Iterable[Any] | None = None,
        distractors: Iterable[Any] | None = None,
    ) -> Self:
        """The arguments are those of `evaluate`."""
        codebook: dict[Any, int] = {}
        codes = _codes(pairwise, "labels", labels, gallery_labels, codebook)
        query_codes, gallery_codes = _split_codes(pairwise, codes)
        for name, side in (("labels", query_codes), ("gallery labels", gallery_codes)):
            refuse_rows(side < 0, f"of the {name} is blank", "Give it a label, or remove it.")
        excluded = Groups.of(pairwise, groups, gallery_groups)
        camera_codes = _camera_codes(pairwise, cameras, gallery_cameras)
        dropped = _label_codes(codebook, "junk", junk, () if cameras is None else JUNK)
        wrong = _label_codes(codebook, "distractors", distractors, () if cameras is None else DISTRACTORS)
        camera_codes[np.isin(codes, [*dropped, *wrong])] = 0  # one camera, so they never match each other
        if (camera_codes >= 0).any():
            camera_groups = np.where(camera_codes < 0, -1, camera_codes * np.int64(len(codebook)) + codes)
            excluded = replace(excluded, camera_groups=Groups._of_codes(pairwise, camera_groups))
        relevant = _occurrences(query_codes, gallery_codes)
        relevant -= excluded.sizes_within(query_codes, gallery_codes)
        task = cls(pairwise, excluded, list(codebook), query_codes, gallery_codes, relevant, dropped, wrong)
        task._require_scorable(
            " outside its own group" * (groups is not None) + " from another camera" * (cameras is not None)
        )
        return task

    def without(self, *labels: int) -> Self:
        """The task that is left when the rows with these labels are taken from both sides."""
        if not labels:
            return self
        queries, rows = ~np.isin(self.labels, labels), ~np.isin(self.gallery_labels, labels)
        return replace(
            self,
            pairwise=self.pairwise.take(queries, rows),
            groups=self.groups.take(queries, rows),
            labels=self.labels[queries],
            gallery_labels=self.gallery_labels[rows],
            relevant=self.relevant[queries],
        )

    def rows_with(self, labels: np.ndarray) -> np.ndarray:
        """The gallery rows that have any of `labels`."""
        return np.concatenate([self._members[label] for label in set(labels.tolist())])

    @cached_property
    def _members(self) -> list[np.ndarray]:
        return np.split(self.gallery_labels.argsort(kind="stable"), np.bincount(self.gallery_labels).cumsum())

    def _require_scorable(self, outside: str) -> None:
        if not self.relevant.any():
            if self.pairwise.leave_one_out:
                cause = f"no row shares its label with another{outside}. Some class needs two such rows."
            else:
                first, second = self.classes[self.labels[0]], self.classes[self.gallery_labels[0]]
                cause = (
                    f"no query's label is in the gallery{outside}. "
                    f"Check that labels such as {first!r:.40} and {second!r:.40} are of one kind."
                )
            raise InputError(f"No query can be scored: {cause}")
        if self.pairwise.all_identical():
            raise InputError(
                "All embeddings are identical under this distance. The model may have collapsed."
            )


def _codes(
    pairwise: PairwiseDistances, name: str, query_values: Any, gallery_values: Any, codebook: dict[Any, int]
) -> np.ndarray:
    """What `encode` gives for the queries, followed by a separate gallery's. Without values, all are −1."""
    sides = [(query_values, name, len(pairwise.queries))]
    if not pairwise.leave_one_out:
        sides.append((gallery_values, f"gallery {name}", len(pairwise.gallery)))
        if (query_values is None) != (gallery_values is None):
            lacking = "gallery has" if gallery_values is None else "queries have"
            raise InputError(f"The {lacking} no {name}. Give {name} for both the queries and the gallery.")
    elif gallery_values is not None:
        raise InputError(f"Gallery {name} were given without a gallery. Give both, or neither.")
    if query_values is None and name != "labels":
        return np.full(sum(rows for *_, rows in sides), -1)
    return np.concatenate([encode(*side, codebook) for side in sides])


def _split_codes(pairwise: PairwiseDistances, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return codes[: len(pairwise.queries)], codes[-len(pairwise.gallery) :]


def _camera_codes(pairwise: PairwiseDistances, cameras: Any, gallery_cameras: Any) -> np.ndarray:
    codebook: dict[Any, int] = {}
    codes = _codes(pairwise, "cameras", cameras, gallery_cameras, codebook)
    return np.append(encode(list(map(camera_name, codebook)), "cameras", len(codebook), {}), -1)[codes]


def _label_codes(codebook: dict[Any, int], name: str, labels: Any, default: Iterable[str]) -> np.ndarray:
    """The codes of `labels`, or if that is None of the `default` ones. They may be given as text."""
    if labels is None and not default:
        return np.empty(0, int)
    texts = list(map(str, codebook))
    if labels is None:
        return np.flatnonzero(np.isin(texts, list(default)))
    requested = [
        texts[codebook[label]] if label in codebook else str(label)
        for label in distinct_values(name, labels, example=[-1])
    ]
    if absent := set(requested) - set(texts):
        raise unknown(f"label in {name}", min(absent), texts)
    return np.flatnonzero(np.isin(texts, requested))


def _occurrences(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    among = np.sort(among)
    return among.searchsorted(values, "right") - among.searchsorted(values, "left")
