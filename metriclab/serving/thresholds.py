"""Below which similarity a search says "no match", and how often that is wrong either way."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np

from metriclab.errors import InputError

FALSE_MATCH_RATE = 0.05
MIN_IMPOSTORS = 19  # the fewest that can show a false-match rate of 5%
QUERIES = "of your queries"
_Z = 1.96


@dataclass(frozen=True)
class Rate:
    """A fraction that was measured on some photos, with its 95% confidence interval.

    Attributes:
        value: The fraction, from 0 to 1.
        low: The lower end of the interval.
        high: Its upper end.
        photos: The number of photos that it was measured on.
    """

    value: float
    low: float
    high: float
    photos: int

    @classmethod
    def of(cls, events: np.ndarray, classes: np.ndarray | None = None) -> Self:
        """Measure how often something happened, with Wilson's interval.

        Args:
            events: N truth values, one for each photo.
            classes: N labels. Photos of one class tend to fare alike, which widens the interval. By default
                the photos count as independent.

        Returns:
            The fraction of `events` that are true.

        Examples:
            >>> import numpy as np
            >>> from metriclab.serving import Rate
            >>> print(Rate.of(np.arange(100) < 5))
            5.0% (2.2% to 11.2%) of 100
        """
        fraction, count = float(events.mean()), float(len(events))
        if classes is not None and 0 < fraction < 1:
            residuals = np.bincount(np.unique(classes, return_inverse=True)[1], events - fraction)
            variance = (residuals**2).sum() / count**2 * len(residuals) / max(len(residuals) - 1, 1)
            count = min(count, fraction * (1 - fraction) / max(variance, 1e-12))
        centre, total = count * fraction + _Z**2 / 2, count + _Z**2
        half = _Z * math.sqrt(count * fraction * (1 - fraction) + _Z**2 / 4)
        return cls(fraction, max((centre - half) / total, 0), min((centre + half) / total, 1), len(events))

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%}) of {self.photos:,}"


@dataclass(frozen=True)
class Threshold:
    """The least similarity of a match, where it comes from, and both kinds of error that it makes.

    A stranger (an impostor) is a photo of a thing that the index does not hold. Printing a threshold gives
    its figures in sentences.

    Attributes:
        similarity: The cosine similarity below which a search says "no match".
        false_match_rate: The fraction of strangers that may get a label. It is the one that was asked for,
            or the lowest that so few photos can show.
        source: Which photos it was calibrated on, in words.
        photos: Their number.
        own_photos: The number of the index's own photos on which the false-match rate holds as well.
        test_rate: The false-match rate on the run's test classes, or on your queries of unknown things. It
            is None if there are none.
        raised_from: The rate that those showed at first, if it was so clearly too high that the threshold
            was raised, or else None.
        false_matches: The strangers that get a label, among those test photos or else among the photos that
            it was calibrated on.
        false_rejections: The photos of known things that get no label, or None if that was not measured.
        nearest_right: The fraction of the photos of known things whose nearest label is right, or None.
        known_source: Which photos of known things were tried, in words.
    """

    similarity: float
    false_match_rate: float
    source: str
    photos: int
    own_photos: int
    test_rate: float | None
    raised_from: float | None
    false_matches: Rate
    false_rejections: Rate | None
    nearest_right: float | None
    known_source: str

    def __str__(self) -> str:
        own = f" and {self.own_photos:,} of the index's own" if self.own_photos else ""
        tested = "of unknown things" if self.source == QUERIES else "test classes"
        lines = [
            f"No match below {self.similarity:.3f}, for at most {100 * self.false_match_rate:.3g}% false "
            f"matches on {self.photos:,} {self.source}{own}."
        ]
        if self.raised_from is not None:
            lines[0] += f" It was raised, since {self.raised_from:.1%} of the photos below passed."
        where = "those" if self.test_rate is None else tested.replace("of", "your queries of")
        lines.append(f"False matches, measured on {where}: {self.false_matches} photos.")
        if not self.false_rejections:
            return "\n".join(
                [*lines, "Known things turned away: not measured. --calibrate QUERIES does that."]
            )
        lines.append(
            f"Known things turned away: {self.false_rejections} {self.known_source}. "
            f"The nearest label is right for {self.nearest_right:.1%}."
        )
        if self.false_rejections.value > 0.5:
            lines.append("If every query is of a known thing, take the nearest label, or use --threshold -1.")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Calibration:
    """The best similarities that some photos reached. Any of the arrays may be empty.

    Each has a row for a photo: its similarity, its class's number, and whether the nearest label was right.
    """

    source: str
    known_source: str
    strangers: np.ndarray
    test: np.ndarray
    own: np.ndarray
    known: np.ndarray
    confidence: tuple[float, float] | None = None  # the arguments of `confidence_of`

    def threshold(self, false_match_rate: float = FALSE_MATCH_RATE) -> Threshold | None:
        """None if there was nothing to calibrate on."""
        if not (isinstance(false_match_rate, Real) and 0 < false_match_rate < 1):
            raise InputError(f"The false-match rate must lie between 0 and 1, not {false_match_rate!r}.")
        if not (count := len(self.strangers)):
            return None
        own, test, known = self.own if len(self.own) >= MIN_IMPOSTORS else self.own[:0], self.test, self.known
        similarity = max(_above(best, false_match_rate) for best in (self.strangers, own) if len(best))
        rate, raised_from = max(false_match_rate, 1 / (count + 1)), None
        if len(test) and (first := Rate.of(test[:, 0] >= similarity)).low > false_match_rate:
            similarity, raised_from = max(similarity, _above(test, false_match_rate)), first.value
        measured = test if len(test) else self.strangers
        false_matches = Rate.of(measured[:, 0] >= similarity, measured[:, 1])
        return Threshold(
            similarity,
            rate,
            self.source,
            count,
            len(own),
            false_matches.value if len(test) else None,
            raised_from,
            false_matches,
            Rate.of(known[:, 0] < similarity, known[:, 1]) if len(known) else None,
            float(known[:, 2].mean()) if len(known) else None,
            self.known_source,
        )


def _above(strangers: np.ndarray, rate: float) -> float:
    # A new stranger is as likely to fall in any one of the gaps between and around the known ones.
    gaps = min(max(math.floor(rate * (len(strangers) + 1) + 1e-9), 1), len(strangers))
    return float(np.sort(strangers[:, 0])[-gaps]) + 1e-6
