"""Train, validation and test: disjoint in their classes wherever the data allows."""

import hashlib
from dataclasses import dataclass

import numpy as np

from metriclab.data.samples import Samples, encode
from metriclab.errors import InputError

MIN_CLASSES = 10  # with fewer, the held-out classes are too few to tell models apart


@dataclass(frozen=True, eq=False)
class Splits:
    train: Samples
    val: Samples | None
    test: Samples | None
    gallery: Samples | None  # what the test queries search; without it they search each other
    test_classes_seen: bool
    notes: tuple[str, ...]

    def fingerprint(self) -> str:
        """A hash of what each part holds. It does not depend on where the data lies."""
        digest = hashlib.sha256()
        for part in (self.train, self.val, self.test, self.gallery):
            digest.update(b"\1")
            if part is None:
                continue
            contents = next(c for c in (part.vectors, part.digests, part.paths) if c is not None)
            for column in (part.labels, contents, part.boxes, _group_names(part)):
                if column is not None and column.dtype.kind == "f":
                    digest.update(np.ascontiguousarray(column).data)
                elif column is not None:
                    digest.update("\0".join([*column.tolist(), ""]).encode(errors="surrogatepass"))
        return digest.hexdigest()[:16]


def split_samples(
    samples: Samples, val_fraction: float = 0.2, test_fraction: float = 0.2, seed: int = 0, fold: int = 0
) -> Splits:
    """Hold out `test_fraction` of the classes, and then `val_fraction` of the rest.

    Parts that the source assigns itself are kept as they are. A fraction of 0 gives its part up to training,
    even then. `fold` picks one of the disjoint blocks of validation classes, and never changes the test.
    """
    for name, fraction in (("val_fraction", val_fraction), ("test_fraction", test_fraction)):
        if not 0 <= fraction < 1:
            raise InputError(f"data.{name} must be at least 0 and below 1, not {fraction}.")
    if seed < 0 or fold < 0:
        raise InputError(f"The split's seed and fold must be 0 or more, not {seed} and {fold}.")
    splitter = _Splitter(samples, seed)
    given = np.full(len(samples), "train") if samples.splits is None else samples.splits
    has_own = bool((given != "train").any())
    test = np.isin(given, ("test", "query")) & (test_fraction > 0)
    gallery = (given == "gallery") & (test_fraction > 0)
    val = (given == "val") & (val_fraction > 0)
    train = ~(test | gallery | val)
    if fold and (val.any() or not val_fraction):
        raise InputError(f"fold={fold} needs val_fraction above 0, and data with no val split of its own.")
    _require_parts(given, train, test, gallery)

    notes = []
    if has_own and not train.all():
        name = (
            f"{samples.benchmark.name}'s standard class-disjoint" if samples.benchmark else "the data's own"
        )
        notes.append(f"Using {name} split.")
    if merged := sorted(set(given[train & (given != "train")].tolist())):
        notes.append(f"The {' and '.join(merged)} images are trained on too, since their fraction is 0.")

    classes = len(splitter.scorable_classes(train))
    by_class = classes >= MIN_CLASSES
    why = (
        f"a split by class needs {MIN_CLASSES} classes of 2 or more {splitter.unit}, and there are {classes}"
    )
    if test_fraction and not has_own:
        test = splitter.hold_out(train, test_fraction, 0, by_class)
        train &= ~test
        notes.append(splitter.describe("Test", test, by_class, why))
    if val_fraction and not val.any():
        # Where the user's own test is of known classes, validation should measure the same thing.
        if has_own and test.any() and splitter.known(test, train).mean() > 0.5:
            trial = splitter.hold_out(train, val_fraction, 0, by_class=False)
            if len(splitter.scorable_classes(trial)) > classes / 2:
                by_class, why = False, "the test classes are in training too"
        val = splitter.hold_out(train, val_fraction, fold, by_class)
        train &= ~val
        if val.any():
            notes.append(splitter.describe("Validation", val, by_class, why))
        else:
            notes.append("No validation, so the last step is kept: the classes are too few and too small.")

    if len(set(splitter.classes[train].tolist())) < 2:
        raise InputError("Training needs at least 2 classes. Add classes, or hold out a smaller fraction.")
    if val.any():
        splitter.require_scorable("val", val)
    if (
        has_own
        and not gallery.any()
        and not len(splitter.scorable_classes(test))
        and splitter.known(test, train).any()
    ):
        gallery = train
        notes.append("No test image has a match in the test part, so they search the training images.")
    if gallery.any() and not splitter.known(test, gallery).any():
        raise InputError("No query's label is in the gallery, so there is nothing to find. Check the labels.")
    if test_fraction and not gallery.any() and (test.any() or not has_own):
        splitter.require_scorable("test", test)

    seen = splitter.known(test, train)
    if has_own and seen.any():
        notes.append(f"{seen.sum():,} of the {len(seen):,} test classes are seen in training.")
    if test_fraction and not test.any():
        notes.append("That split has no test part, so there is no test score.")
    if train.all():
        notes.append("Training on everything: nothing is held out, so nothing is scored.")
    val_part, test_part, gallery_part = (samples.take(p) if p.any() else None for p in (val, test, gallery))
    return Splits(samples.take(train), val_part, test_part, gallery_part, bool(seen.any()), tuple(notes))


def _group_names(samples: Samples) -> np.ndarray | None:
    """`groups`, with a name of its own for each blank. Splits and their fingerprints depend on the names."""
    if samples.groups is None or samples.places is None:
        return samples.groups
    return np.where(samples.groups == "", samples.places, samples.groups)


def _require_parts(given: np.ndarray, train: np.ndarray, test: np.ndarray, gallery: np.ndarray) -> None:
    if not train.any():
        raise InputError("The data's own split has no train part. Add one, or remove the split.")
    if gallery.any() and not test.any():
        raise InputError("The split has a gallery and no queries. Mark some images as query.")
    if (given[test] == "query").any() and not gallery.any():
        raise InputError("The split has queries and no gallery. Add one, or mark the queries as test.")


class _Splitter:
    """Chooses and inspects parts, each of which is a mask over the rows."""

    def __init__(self, samples: Samples, seed: int) -> None:
        self.samples, self.seed = samples, seed
        self.unit = "images" if samples.groups is None else "groups"
        names, self.classes = encode(samples.labels)
        groups = _group_names(samples)
        self.groups = np.arange(len(samples)) if groups is None else encode(groups)[1]
        self.class_order = np.random.default_rng(seed).permutation(len(names))

    def scorable_classes(self, part: np.ndarray) -> np.ndarray:
        """The classes in which an image has another to find, in a shuffled order."""
        classes, groups = self.classes[part], self.groups[part]
        one_group = np.zeros(len(self.class_order), np.int64)
        one_group[classes] = groups
        return self.class_order[np.isin(self.class_order, classes[groups != one_group[classes]])]

    def known(self, part: np.ndarray, other: np.ndarray) -> np.ndarray:
        """For each class of `part`, whether `other` has it too."""
        return np.isin(np.unique(self.classes[part]), self.classes[other])

    def hold_out(self, pool: np.ndarray, fraction: float, fold: int, by_class: bool) -> np.ndarray:
        held = self._classes_of(pool, fraction, fold) if by_class else self._images_of(pool, fraction, fold)
        if fold and not held.any():
            raise InputError(f"There is no fold {fold} at val_fraction={fraction}. Folds count from 0.")
        return held

    def _classes_of(self, pool: np.ndarray, fraction: float, fold: int) -> np.ndarray:
        classes = self.scorable_classes(pool)
        start, stop = _block(np.array(len(classes)), fraction, fold)
        return pool & np.isin(self.classes, classes[start:stop]) & (stop <= len(classes))

    def _images_of(self, pool: np.ndarray, fraction: float, fold: int) -> np.ndarray:
        """The same share of every class that can spare 2 units and keep 2."""
        units = self._units()
        ids, first_rows = np.unique(units[pool], return_index=True)
        classes = self.classes[pool][first_rows]
        order = np.lexsort((np.random.default_rng([self.seed, len(ids)]).random(len(ids)), classes))
        ids, classes = ids[order], classes[order]
        ranks = np.arange(len(ids)) - np.searchsorted(classes, classes)
        sizes = np.bincount(classes)[classes]
        start, stop = _block(sizes, fraction, fold)
        chosen = (start <= ranks) & (ranks < stop) & (stop <= sizes) & (sizes - (stop - start) >= 2)
        return pool & np.isin(units, ids[chosen])

    def _units(self) -> np.ndarray:
        """An id for each row, shared by rows that must stay together: those of one group, and duplicates."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        samples, count = self.samples, len(self.samples)
        if samples.vectors is not None:
            contents = np.array([hashlib.sha256(row.tobytes()).hexdigest() for row in samples.vectors])
        else:
            contents = samples.paths if samples.digests is None else samples.digests
        links = coo_array(
            (np.ones(count), (self.groups, count + encode(contents)[1])), shape=(2 * count,) * 2
        )
        return connected_components(links, directed=False)[1][self.groups]

    def describe(self, name: str, part: np.ndarray, by_class: bool, why: str) -> str:
        if by_class:
            return f"{name}: {len(np.unique(self.classes[part])):,} classes held out of training."
        return f"{name}: split by image, so its classes are seen in training, because {why}."

    def require_scorable(self, name: str, part: np.ndarray) -> None:
        unit = self.unit
        if not part.any():
            problem = f"under {MIN_CLASSES} classes have 2 {unit}, and none has 2 to spare and 2 to keep"
        elif not len(self.scorable_classes(part)):
            problem = f"none of its classes has 2 {unit}, so no image has a match to find"
        elif len(np.unique(self.classes[part])) < 2:
            problem = "it has one class, so every match would be right"
        else:
            return
        raise InputError(
            f"The {name} part cannot be scored: {problem}. Add images, or set data.{name}_fraction=0."
        )


def _block(sizes: np.ndarray, fraction: float, fold: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the `fold`-th block of `fraction` of each size starts and stops. A block holds 2 or more."""
    length = np.maximum(fraction * sizes, 2)
    return (fold * length + 0.5).astype(int), ((fold + 1) * length + 0.5).astype(int)
