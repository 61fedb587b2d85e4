"""Below which similarity a search says "no match".

A false match is a photo of something that the index does not hold, whose best similarity still reaches the
threshold. That is the best of all the index's photos, so it rises as the index grows, and a rate for single
pairs would say little. Each index is therefore searched for the run's validation photos, with each photo's
own class hidden, and keeps the similarities that these *strangers* reach.

Real strangers often resemble the index's things more than the validation classes do. So its own labelled
photos play the stranger too, and the stricter of the two thresholds holds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real

import numpy as np

from metriclab.data.samples import encode
from metriclab.errors import InputError
from metriclab.serving.cells import Cells
from metriclab.serving.model import HeldOut

FALSE_MATCH_RATE = 0.05
_ENOUGH = 19  # strangers, to speak of one in 20
_OWN_PHOTOS = 1000
_COPY = 0.9995  # the same photo, embedded in another precision, is more similar than this


@dataclass(frozen=True)
class Threshold:
    similarity: float
    false_match_rate: float  # as asked for, or the lowest that so few photos can show
    source: str  # the photos that it was calibrated on
    photos: int
    own_photos: int  # of the index, on which it holds the rate as well
    test_rate: float | None  # measured on the run's test classes

    def __str__(self) -> str:
        own = f" and {self.own_photos:,} of the index's own" if self.own_photos else ""
        measured = "" if self.test_rate is None else f" Measured on test classes: {self.test_rate:.1%}."
        return (
            f"No match below {self.similarity:.3f}, for at most {100 * self.false_match_rate:.3g}% false "
            f"matches on {self.photos:,} {self.source}{own}.{measured}"
        )


@dataclass(frozen=True, eq=False)
class Calibration:
    """The best similarities that strangers reached. Any of the arrays may be empty."""

    source: str
    strangers: np.ndarray
    test: np.ndarray
    own: np.ndarray

    def threshold(self, false_match_rate: float = FALSE_MATCH_RATE) -> Threshold | None:
        """None if there was nothing to calibrate on."""
        if not (isinstance(false_match_rate, Real) and 0 < false_match_rate < 1):
            raise InputError(f"The false-match rate must lie between 0 and 1, not {false_match_rate!r}.")
        if not (count := len(self.strangers)):
            return None
        own = self.own if len(self.own) >= _ENOUGH else self.own[:0]
        similarity = max(_above(best, false_match_rate) for best in (self.strangers, own) if len(best))
        test_rate = float((self.test >= similarity).mean()) if len(self.test) else None
        rate = max(false_match_rate, 1 / (count + 1))
        return Threshold(similarity, rate, self.source, count, len(own), test_rate)


def _above(best: np.ndarray, rate: float) -> float:
    # A new stranger is as likely to fall in any one of the gaps between and around the known ones.
    gaps = min(max(math.floor(rate * (len(best) + 1) + 1e-9), 1), len(best))
    return float(np.sort(best)[-gaps]) + 1e-6


def calibrate(cells: Cells, labels: np.ndarray, val: HeldOut | None, test: HeldOut | None) -> Calibration:
    """`labels` has one label for each row of `cells`, with "" for none."""
    gallery = _Gallery(cells, labels)
    labelled = np.flatnonzero(labels != "")
    labelled = np.random.default_rng(0).permutation(labelled)[:_OWN_PHOTOS]
    own = gallery.strangers(HeldOut(cells.vectors[labelled], labels[labelled]))

    def choices() -> Iterator[tuple[str, np.ndarray]]:
        yield "validation photos", gallery.strangers(val)
        yield "of the index's own photos", own
        if val:
            among = _Gallery(Cells.exact(val.vectors), val.labels)
            yield "validation photos that searched each other, not this index", among.strangers(val)

    source, strangers = "", own[:0]
    for name, best in choices():
        if len(strangers) < min(len(best), _ENOUGH):
            source, strangers = name, best
    return Calibration(source, strangers, gallery.strangers(test), own[:0] if strangers is own else own)


class _Gallery:
    def __init__(self, cells: Cells, labels: np.ndarray) -> None:
        names, self.classes = encode(labels)
        self.cells, self.codes = cells, {name: code for code, name in enumerate(names.tolist())}

    def strangers(self, photos: HeldOut | None) -> np.ndarray:
        if photos is None or not len(photos.labels):
            return np.empty(0, np.float32)
        own = np.array([self.codes.get(label, -1) for label in photos.labels.tolist()])
        best = self.cells.best_of_others(photos.vectors, own, self.classes)
        # A class with a photo in the index under another label, or none, cannot be hidden.
        exposed = np.isin(photos.labels, photos.labels[best > _COPY])
        return best[np.isfinite(best) & ~exposed]
