"""Calibrates open-set search: the similarities that known things and strangers (impostors) reach.

A false match is a photo of something that the index does not hold, whose best similarity still reaches the
threshold. That is the best of all the index's photos, so it rises as the index grows, and a rate for single
pairs would say little. Each index is therefore searched for the run's validation photos, with each photo's
own class hidden, and keeps the similarities that these *strangers* reach.

Real strangers often resemble the index's things more than the validation classes do. So its own labelled
photos play the stranger too, and the stricter of the two thresholds holds. The user's own labelled queries
take the place of all these.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from metriclab.evaluation.blocks import blocks
from metriclab.serving.confidence import fit_confidence
from metriclab.serving.embeddings import HeldOut
from metriclab.serving.neighbours import FlatIndex, IVFIndex
from metriclab.serving.thresholds import MIN_IMPOSTORS, QUERIES, Calibration

_OWN_PHOTOS = 1000
_LISTED = 64  # neighbours, among which another class is usually found
# The same photo, embedded in another precision, comes closer than this to its own similarity.
_COPY = {"float32": 5e-4, "int8": 2e-3, "binary": 0.05}
_NONE = np.empty((0, 3), np.float32)


class _Trial(NamedTuple):
    """Rows as in a `Calibration`."""

    strangers: np.ndarray = _NONE  # each photo, with its class hidden
    known: np.ndarray = _NONE  # those whose class the gallery has other photos of
    unknown: np.ndarray = _NONE  # those whose class it lacks


def calibrate(
    gallery: FlatIndex | IVFIndex,
    labels: list[str],
    held_out: Mapping[str, HeldOut],
    trained_on: Collection[str],
) -> Calibration:
    """`labels` has one for each row, with "" for none. `held_out` may have "val", "test" and "queries"."""
    codec, searcher = gallery.codec, _Searcher(gallery, labels)

    def tried(part: str, on: _Searcher = searcher) -> _Trial:
        photos = held_out.get(part)
        return on.trial(codec.query(photos.vectors), photos.labels) if photos else _Trial()

    if "queries" in held_out:
        strangers, known, unknown = tried("queries")
        return Calibration(QUERIES, QUERIES, strangers, unknown, _NONE, known, _confidence(known, unknown))

    def own_trial(skipped: Collection[str]) -> _Trial:
        rows = np.flatnonzero([label not in skipped for label in labels])
        rows = np.random.default_rng(0).permutation(rows)[:_OWN_PHOTOS]
        return searcher.trial(codec.decode(gallery.codes[rows]), np.array([labels[row] for row in rows], str))

    own, val, among = own_trial({""}), held_out.get("val"), _Trial()
    if val:
        among = tried("val", _Searcher(FlatIndex(codec, codec.encode(val.vectors)), val.labels.tolist()))
    fallbacks = {
        "of the index's own photos": own,
        "validation photos that searched each other, not this index": among,
    }
    source, first = _first_with_enough({"validation photos": tried("val")} | fallbacks, "strangers")
    # Photos of the classes that the model was trained on flatter it.
    unseen = own_trial({"", *trained_on}) if trained_on else _Trial()
    preferred = (
        {"of the index's own photos, of classes not trained on": unseen} if len(unseen.known) >= 100 else {}
    )
    known_source, second = _first_with_enough(preferred | fallbacks, "known")
    return Calibration(
        source,
        known_source,
        first.strangers,
        tried("test").strangers,
        _NONE if first is own else own.strangers,
        second.known,
        _confidence(second.known, second.strangers[np.isin(second.strangers[:, 1], second.known[:, 1])]),
    )


def _first_with_enough(trials: dict[str, _Trial], kind: str) -> tuple[str, _Trial]:
    return max(trials.items(), key=lambda item: min(len(getattr(item[1], kind)), MIN_IMPOSTORS))


def _confidence(known: np.ndarray, strangers: np.ndarray) -> tuple[float, float] | None:
    both = np.concatenate([known, strangers])
    return fit_confidence(both[:, 0], both[:, 2] > 0) if len(known) else None


class _Searcher:
    def __init__(self, gallery: FlatIndex | IVFIndex, labels: list[str]) -> None:
        self.gallery, self.numbers = gallery, {label: at for at, label in enumerate(dict.fromkeys(labels))}
        self.classes = np.array([self.numbers[label] for label in labels])

    def trial(self, queries: np.ndarray, labels: np.ndarray) -> _Trial:
        if not len(labels):
            return _Trial()
        own = np.array([self.numbers.get(label, -1) for label in labels.tolist()])
        scores, rows = self.gallery.search(queries, _LISTED)
        is_own, codec = self.classes[rows] == own[:, None], self.gallery.codec
        itself = np.vecdot(queries, codec.decode(codec.quantise(queries)))
        is_copy = scores > itself[:, None] - _COPY[codec.codes]
        other = np.where(is_own, -np.inf, scores).max(axis=1)
        if len(self.gallery) > _LISTED and (lost := np.flatnonzero(is_own.all(axis=1))).size:
            other[lost] = self._best_of_others(queries[lost], own[lost])
        same = np.where(is_own & ~is_copy, scores, -np.inf).max(axis=1)

        # A class with a photo in the index under another label, or none, cannot be hidden.
        hidden = np.isfinite(other) & ~np.isin(labels, labels[(is_copy & ~is_own).any(axis=1)])
        best = np.maximum(same, other)
        held = (own >= 0) & (np.bincount(self.classes)[own] > (is_own & is_copy).sum(axis=1))
        classes = np.unique(labels, return_inverse=True)[1]
        strangers = np.column_stack([other, classes, 0 * classes]).astype(np.float32)
        known = np.column_stack([best, classes, same > other]).astype(np.float32)
        return _Trial(strangers[hidden], known[held & np.isfinite(best)], strangers[hidden & (own < 0)])

    def _best_of_others(self, queries: np.ndarray, own: np.ndarray) -> np.ndarray:
        best = np.full(len(queries), -np.inf)
        for part in blocks(len(self.gallery), 2**22 // len(queries)):
            similarities = queries @ self.gallery.vectors[part].T
            similarities[own[:, None] == self.classes[part]] = -np.inf
            best = np.maximum(best, similarities.max(axis=1))
        return best
