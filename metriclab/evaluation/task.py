"""A retrieval task: which gallery rows are right for each query, and which are left out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.inputs import encode, refuse_rows
from metriclab.evaluation.space import Points

Where = TypeVar("Where", bound=Points)


@dataclass(frozen=True)
class Groups:
    """A query never meets a gallery row of its own group. Leave-one-out puts each row in its own."""

    queries: np.ndarray
    gallery: np.ndarray

    @classmethod
    def of(cls, space: Points, groups: Any = None, gallery_groups: Any = None) -> Self:
        _require_both_sides(space, "groups", groups, gallery_groups)
        book: dict[Any, int] = {}

        def codes(values: Any, name: str, rows: int, first_spare: int) -> np.ndarray:
            own = np.arange(first_spare, first_spare + rows, dtype=np.int32)
            if values is None:
                return own
            given = encode(values, name, rows, book)
            return np.where(given < 0, own, given)

        total = len(space.queries) + len(space.gallery)
        queries = codes(groups, "groups", len(space.queries), total)
        if space.leave_one_out:
            return cls(queries, queries)
        return cls(queries, codes(gallery_groups, "gallery groups", len(space.gallery), total + len(queries)))

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many gallery rows are left out for each query."""
        return _occurrences(self.queries, self.gallery)


@dataclass(frozen=True)
class Task(Generic[Where]):
    space: Where
    groups: Groups
    classes: list[Any]  # the labels as given; the arrays below hold positions in this list
    labels: np.ndarray
    gallery_labels: np.ndarray
    relevant: np.ndarray  # R: the number of right gallery rows for each query

    @classmethod
    def of(cls, space: Where, labels: Any, gallery_labels: Any, groups: Any, gallery_groups: Any) -> Self:
        book: dict[Any, int] = {}
        ours = theirs = _label_codes(labels, "labels", len(space.queries), book)
        _require_both_sides(space, "labels", labels, gallery_labels)
        if not space.leave_one_out:
            theirs = _label_codes(gallery_labels, "gallery labels", len(space.gallery), book)
        apart = Groups.of(space, groups, gallery_groups)
        width = np.int64(len(book))
        left_out = _occurrences(apart.queries * width + ours, apart.gallery * width + theirs)
        task = cls(space, apart, list(book), ours, theirs, _occurrences(ours, theirs) - left_out)
        task._require_signal(grouped=groups is not None)
        return task

    def rows_with(self, labels: np.ndarray) -> np.ndarray:
        """The gallery rows that have any of `labels`."""
        return np.concatenate([self._members[label] for label in set(labels.tolist())])

    @cached_property
    def _members(self) -> list[np.ndarray]:
        return np.split(self.gallery_labels.argsort(kind="stable"), np.bincount(self.gallery_labels).cumsum())

    def _require_signal(self, grouped: bool) -> None:
        if not self.relevant.any():
            outside = " outside its own group" if grouped else ""
            if self.space.leave_one_out:
                cause = f"no row shares its label with another{outside}. Some class needs two rows."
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


def _label_codes(values: Any, name: str, rows: int, book: dict[Any, int]) -> np.ndarray:
    codes = encode(values, name, rows, book)
    refuse_rows(codes < 0, f"of the {name} is blank", "Give it a label, or remove it.")
    return codes


def _require_both_sides(space: Points, name: str, ours: Any, theirs: Any) -> None:
    if space.leave_one_out:
        if theirs is not None:
            raise InputError(f"Gallery {name} were given without a gallery. Give both, or neither.")
    elif (ours is None) != (theirs is None):
        lacking = "gallery has" if theirs is None else "queries have"
        raise InputError(f"The {lacking} no {name}. Give {name} for both the queries and the gallery.")


def _occurrences(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    among = np.sort(among)
    return among.searchsorted(values, "right") - among.searchsorted(values, "left")
