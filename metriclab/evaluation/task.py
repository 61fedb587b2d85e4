"""A retrieval task: which gallery rows are right for each query, and which are left out."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np

from metriclab.data.cameras import DISTRACTORS, JUNK, camera_name
from metriclab.errors import InputError, unknown
from metriclab.evaluation.arrays import encode, listed, refuse_rows
from metriclab.evaluation.space import Points

Where = TypeVar("Where", bound=Points)
Index = Any  # whatever picks from an array


@dataclass(frozen=True)
class Groups:
    """A query never meets a gallery row of its own group. Leave-one-out puts each row in its own."""

    queries: np.ndarray
    gallery: np.ndarray
    views: "Groups | None" = None  # a second grouping that does the same: one label, seen by one camera

    @classmethod
    def of(cls, space: Points, groups: Any = None, gallery_groups: Any = None) -> Self:
        return cls._of_codes(space, _codes(space, "groups", groups, gallery_groups, {}))

    @classmethod
    def _of_codes(cls, space: Points, codes: np.ndarray) -> Self:
        """From `_codes`. A row with a negative one is a group of its own."""
        codes = np.unique(np.where(codes < 0, -1 - np.arange(len(codes)), codes), return_inverse=True)[1]
        return cls(*_sides(space, codes.astype(np.int32)))

    def hides(self, queries: Index, rows: Index = slice(None)) -> np.ndarray:
        """Whether each of the gallery's `rows` is left out for `queries`. The two are broadcast."""
        hidden = self.queries[queries] == self.gallery[rows]
        return hidden | self.views.hides(queries, rows) if self.views else hidden

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many gallery rows are left out for each query."""
        return self.sizes_within(0, 0)

    def sizes_within(self, labels: Any, gallery_labels: Any) -> np.ndarray:
        """How many of those have the query's label."""
        width = np.int64(2**31)  # above any group's code
        sizes = _occurrences(labels * width + self.queries, gallery_labels * width + self.gallery)
        if not (views := self.views):
            return sizes
        both = replace(self, views=None).sizes_within(views.queries, views.gallery)
        return sizes + views.sizes - both

    def take(self, queries: np.ndarray, rows: np.ndarray) -> "Groups":
        return Groups(
            self.queries[queries], self.gallery[rows], self.views and self.views.take(queries, rows)
        )


@dataclass(frozen=True)
class Task(Generic[Where]):
    space: Where
    groups: Groups
    classes: list[Any]  # the labels as given; the arrays below hold positions in this list
    labels: np.ndarray
    gallery_labels: np.ndarray
    relevant: np.ndarray  # R: the number of right gallery rows for each query
    junk: np.ndarray  # labels that `without` is to take out before any ranking
    distractors: np.ndarray  # labels that are only ever wrong answers

    @classmethod
    def of(
        cls,
        space: Where,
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
        book: dict[Any, int] = {}
        codes = _codes(space, "labels", labels, gallery_labels, book)
        ours, theirs = _sides(space, codes)
        for name, side in (("labels", ours), ("gallery labels", theirs)):
            refuse_rows(side < 0, f"of the {name} is blank", "Give it a label, or remove it.")
        apart = Groups.of(space, groups, gallery_groups)
        seen_by = _camera_codes(space, cameras, gallery_cameras)
        dropped = _named(book, "junk", junk, () if cameras is None else JUNK)
        wrong = _named(book, "distractors", distractors, () if cameras is None else DISTRACTORS)
        seen_by[np.isin(codes, [*dropped, *wrong])] = 0  # as one view, such rows never match each other
        if (seen_by >= 0).any():
            views = np.where(seen_by < 0, -1, seen_by * np.int64(len(book)) + codes)
            apart = replace(apart, views=Groups._of_codes(space, views))
        relevant = _occurrences(ours, theirs) - apart.sizes_within(ours, theirs)
        task = cls(space, apart, list(book), ours, theirs, relevant, dropped, wrong)
        task._require_signal(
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
            space=self.space.take(queries, rows),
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

    def _require_signal(self, outside: str) -> None:
        if not self.relevant.any():
            if self.space.leave_one_out:
                cause = f"no row shares its label with another{outside}. Some class needs two such rows."
            else:
                ours, theirs = self.classes[self.labels[0]], self.classes[self.gallery_labels[0]]
                cause = (
                    f"no query's label is in the gallery{outside}. "
                    f"Check that labels such as {ours!r:.40} and {theirs!r:.40} are of one kind."
                )
            raise InputError(f"No query can be scored: {cause}")
        if self.space.coincide():
            raise InputError(
                "All embeddings are identical under this distance. The model may have collapsed."
            )


def _codes(space: Points, name: str, ours: Any, theirs: Any, book: dict[Any, int]) -> np.ndarray:
    """What `encode` gives for the queries, followed by a separate gallery's. Without values, all are −1."""
    sides = [(ours, name, len(space.queries))]
    if not space.leave_one_out:
        sides.append((theirs, f"gallery {name}", len(space.gallery)))
        if (ours is None) != (theirs is None):
            lacking = "gallery has" if theirs is None else "queries have"
            raise InputError(f"The {lacking} no {name}. Give {name} for both the queries and the gallery.")
    elif theirs is not None:
        raise InputError(f"Gallery {name} were given without a gallery. Give both, or neither.")
    if ours is None and name != "labels":
        return np.full(sum(rows for *_, rows in sides), -1)
    return np.concatenate([encode(*side, book) for side in sides])


def _sides(space: Points, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return codes[: len(space.queries)], codes[-len(space.gallery) :]


def _camera_codes(space: Points, cameras: Any, gallery_cameras: Any) -> np.ndarray:
    book: dict[Any, int] = {}
    codes = _codes(space, "cameras", cameras, gallery_cameras, book)
    return np.append(encode(list(map(camera_name, book)), "cameras", len(book), {}), -1)[codes]


def _named(book: dict[Any, int], name: str, labels: Any, usual: Iterable[str]) -> np.ndarray:
    """The codes of `labels`, or if that is None of the `usual` ones. They may be given as text."""
    if labels is None and not usual:
        return np.empty(0, int)
    texts = list(map(str, book))
    if labels is None:
        return np.flatnonzero(np.isin(texts, list(usual)))
    given = [
        texts[book[label]] if label in book else str(label) for label in listed(name, labels, example=[-1])
    ]
    if absent := set(given) - set(texts):
        raise unknown(f"label in {name}", min(absent), texts)
    return np.flatnonzero(np.isin(texts, given))


def _occurrences(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    among = np.sort(among)
    return among.searchsorted(values, "right") - among.searchsorted(values, "left")
