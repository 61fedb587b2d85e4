"""The rule that chooses which classes, or images, to hold out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from metriclab.data.cameras import camera_name
from metriclab.data.duplicates import (
    content_hashes,
    find_originals,
    first_in_group,
    first_occurrences,
    hashes,
    merged_groups,
)
from metriclab.data.samples import Samples, factorize

SLACK = 0.2  # how far a part's number of classes may stray, so that classes need not move to make it exact


class Trained(NamedTuple):
    """For each row, whether the starting weights may have been trained on its class, and on its picture."""

    classes: np.ndarray
    pictures: np.ndarray


class HoldOut:
    """Chooses and inspects parts, each a mask over the rows. The arguments are those of `split_samples`."""

    def __init__(
        self, samples: Samples, seed: int, catch_all: Sequence[str] = (), trained: Trained | None = None
    ) -> None:
        rows, originals = np.arange(len(samples)), samples.originals
        self.originals = find_originals(samples, None) if originals is None else first_occurrences(originals)
        self.samples, self.seed = replace(samples, originals=self.originals), seed
        self.names, self.classes = factorize(samples.labels)
        self.ordinary = ~np.isin(samples.labels, catch_all)
        self.trained = trained or Trained(rows < 0, rows < 0)
        groups = merged_groups(self.samples)
        self.groups = rows if groups is None else first_in_group(groups)
        self.unit = "groups" if samples.groups is not None else "images"
        if (self.originals != rows).any():
            self.unit += " that are not copies"
        self.cameras = rows
        if samples.cameras is not None:
            self.cameras = first_in_group(np.array(list(map(camera_name, samples.cameras.tolist()))))
            self.unit += " from different cameras"

    def scorable_classes(self, part: np.ndarray) -> np.ndarray:
        """The classes in which an image has another to find: in another group, and from another camera."""
        part = part & self.ordinary
        classes = self.classes[part]

        def varied(ids: np.ndarray) -> np.ndarray:
            one = np.zeros(len(self.names), np.int64)
            one[classes] = ids[part]
            return classes[ids[part] != one[classes]]

        return np.intersect1d(varied(self.groups), varied(self.cameras))

    def known(self, part: np.ndarray, other: np.ndarray) -> np.ndarray:
        """For each class of `part`, whether `other` has it too."""
        return np.isin(np.unique(self.classes[part]), self.classes[other])

    def copies_of(self, part: np.ndarray) -> np.ndarray:
        """The rows that show a picture of `part`."""
        return np.isin(self.originals, self.originals[part])

    def classes_of(self, pool: np.ndarray, name: str, fraction: float, fold: int, later: float) -> np.ndarray:
        """About `fraction` of the classes. Another part will take `later` of the rest.

        Each label draws a number from 0 to 1, and is held out if that falls in the fold's interval.
        """
        classes = self.scorable_classes(pool)
        # Classes that share a picture may well be one, so they stay in training if enough others are left.
        sharing = self.classes[self.copies_of(self.classes != self.classes[self.originals])]
        if len(apart := np.setdiff1d(classes, sharing)) >= max(len(classes) / 2, 8):
            classes = apart
        draws = self._draws(name, self.names[classes])
        classes, draws = classes[draws.argsort()], np.sort(draws)
        first, chosen = (classes[_fold_slice(draws, fraction, number)] for number in (0, fold))
        unseen = classes[~np.isin(classes, self.classes[self.trained.classes])]
        if np.isin(first, unseen).sum() >= max(len(first) / 2, 2):
            instead = chosen[np.isin(chosen, unseen)]
        else:  # too few unseen classes have drawn this part, so others step in
            portion = fraction / (fraction + later * (1 - fraction))
            count = max(min(len(first), int(portion * len(unseen))), 2)
            instead = unseen[fold * count : (fold + 1) * count]
        return pool & np.isin(self.classes, instead if len(instead) >= 2 and len(chosen) else chosen)

    def images_of(self, pool: np.ndarray, name: str, fraction: float, fold: int) -> np.ndarray:
        """`fraction` of every class that can spare 2 units and keep 2. A unit is a group, with its copies."""
        pool, units = pool & self.ordinary, self.units()
        ids, firsts = np.unique(units[pool], return_index=True)
        rows = np.flatnonzero(pool)[firsts]
        order = np.lexsort((self.image_draws(name, rows), self.classes[rows]))
        ids, classes = ids[order], self.classes[rows][order]
        ranks = np.arange(len(ids)) - np.searchsorted(classes, classes)
        sizes = np.bincount(classes)[classes]
        start, stop = fold_bounds(sizes, fraction, fold)
        chosen = (start <= ranks) & (ranks < stop) & (stop <= sizes) & (sizes - (stop - start) >= 2)
        return pool & np.isin(units, ids[chosen])

    def units(self) -> np.ndarray:
        """An id for each row, shared by the rows that must stay together."""
        return self.groups

    def image_draws(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A number for each of `rows`. The lowest of a class are held out first."""
        return self._draws(name, content_hashes(self.samples.take(rows))) + self.trained.pictures[rows]

    def _draws(self, name: str, keys: np.ndarray) -> np.ndarray:
        return hashes(f"{self.seed} {name} {key}" for key in keys.tolist()) / 2.0**64


def group_names(samples: Samples) -> np.ndarray | None:
    """`samples.groups`, with a name of its own for each blank. Fingerprints depend on the names."""
    if samples.groups is None or samples.places is None:
        return samples.groups
    return np.where(samples.groups == "", samples.places, samples.groups)


def fold_bounds(sizes: np.ndarray, fraction: float, fold: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the `fold`-th block of `fraction` of each of `sizes` starts and stops. It holds 2 or more."""
    length = np.maximum(fraction * sizes, 2)
    return (fold * length + 0.5).astype(int), ((fold + 1) * length + 0.5).astype(int)


def _fold_slice(draws: np.ndarray, fraction: float, fold: int) -> slice:
    """The sorted `draws` in the `fold`-th `fraction` of 0 to 1, its ends kept near the exact block's."""
    exact = np.array(fold_bounds(np.array(len(draws)), fraction, fold))
    slack = int(SLACK * len(draws) * min(fraction, 1 - fraction) + 1e-9)
    ends = draws.searchsorted(np.array([fold, fold + 1]) * fraction).clip(exact - slack, exact + slack)
    return slice(*ends) if exact[1] <= len(draws) else slice(0)
