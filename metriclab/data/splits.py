"""Train, validation and test: disjoint in their classes wherever the data allows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from metriclab.data.cameras import wide_groups_note
from metriclab.data.catch_all import catch_all_note
from metriclab.data.duplicates import merged_groups
from metriclab.data.holdout import HoldOut, Trained, group_names
from metriclab.data.samples import Samples
from metriclab.errors import InputError

MIN_CLASSES = 10  # with fewer, the held-out classes are too few to tell models apart
PARTS = ("train", "val", "test", "gallery")


@dataclass(frozen=True, eq=False)
class Splits:
    """The parts of a data set. Test queries search the gallery or, without one, each other."""

    samples: Samples
    rows: dict[str, np.ndarray]  # of `samples`, for each of `PARTS` that there is
    test_classes_seen: bool  # False only if no test class can have been trained on
    notes: tuple[str, ...]

    @cached_property
    def parts(self) -> dict[str, Samples]:
        """Each part's samples. The copies of a picture share a group, so that they never match each other."""
        merged = replace(self.samples, groups=merged_groups(self.samples))
        return {name: merged.take(rows) for name, rows in self.rows.items()}

    @property
    def train(self) -> Samples:
        return self.parts["train"]

    @property
    def val(self) -> Samples | None:
        return self.parts.get("val")

    @property
    def test(self) -> Samples | None:
        return self.parts.get("test")

    @property
    def gallery(self) -> Samples | None:
        return self.parts.get("gallery")

    def fingerprint(self) -> str:
        """A hash of what each part holds. It does not depend on where the data lies."""
        digest = hashlib.sha256()
        for part in map(self.parts.get, PARTS):
            digest.update(b"\1")
            if part is None:
                continue
            contents = next(c for c in (part.vectors, part.digests, part.paths) if c is not None)
            for column in (part.labels, contents, part.boxes, group_names(part), part.cameras):
                if column is not None and column.dtype.kind == "f":
                    digest.update(np.ascontiguousarray(column).data)
                elif column is not None:
                    digest.update("\0".join([*column.tolist(), ""]).encode(errors="surrogatepass"))
        return digest.hexdigest()[:16]


def split_samples(
    samples: Samples,
    val_fraction: float = 0.2,
    test_fraction: float = 0.2,
    seed: int = 0,
    fold: int = 0,
    catch_all: Sequence[str] = (),
    trained: Trained | None = None,
    rule: type[HoldOut] = HoldOut,
) -> Splits:
    """Hold out about `test_fraction` of the classes of `samples`, and then `val_fraction` of the rest.

    Parts that the source assigns itself are kept as they are. A fraction of 0 gives its part up to training,
    even then. `fold` picks one of the disjoint blocks of validation classes, and never changes the test.
    `catch_all` labels are never scored. What is `trained` is held out only if nothing else is left. `rule`
    chooses what to hold out, given `seed`.
    """
    for name, fraction in (("val_fraction", val_fraction), ("test_fraction", test_fraction)):
        if not 0 <= fraction < 1:
            raise InputError(f"data.{name} must be at least 0 and below 1, not {fraction}.")
    if seed < 0 or fold < 0:
        raise InputError(f"The split's seed and fold must be 0 or more, not {seed} and {fold}.")
    chooser = rule(samples, seed, catch_all, trained)
    samples = chooser.samples
    given = np.full(len(samples), "train") if samples.splits is None else samples.splits
    has_own = bool((given != "train").any())
    test = np.isin(given, ("test", "query")) & (test_fraction > 0)
    gallery = (given == "gallery") & (test_fraction > 0)
    val = (given == "val") & (val_fraction > 0)
    train = ~(test | gallery | val)
    test, val = test & chooser.ordinary, val & chooser.ordinary
    if fold and (val.any() or not val_fraction):
        raise InputError(f"fold={fold} needs val_fraction above 0, and data with no val split of its own.")
    _require_parts(given, train, test, gallery)

    notes = catch_all_note(samples, np.unique(samples.labels[~chooser.ordinary]).tolist())
    notes += wide_groups_note(chooser.classes, chooser.groups)
    if samples.cameras is not None:
        notes.append("Scored by the camera protocol: a query never meets its own label from its own camera.")
    if has_own and not train.all():
        name = (
            f"{samples.benchmark.name}'s standard class-disjoint" if samples.benchmark else "the data's own"
        )
        notes.append(f"Using {name} split.")
    if merged := sorted(set(given[train & (given != "train")].tolist())):
        notes.append(f"The {' and '.join(merged)} images are trained on too, since their fraction is 0.")

    classes = len(chooser.scorable_classes(train))
    by_class = classes >= MIN_CLASSES
    why = f"a split by class needs {MIN_CLASSES} classes of 2 or more {chooser.unit}, and there are {classes}"

    def hold_out(name: str, fraction: float, fold: int = 0, later: float = 0) -> np.ndarray:
        """Take a part out of `train`, along with any copies of its pictures."""
        if by_class:
            held = chooser.classes_of(train, name, fraction, fold, later)
            notes.append(f"{name}: {len(np.unique(chooser.classes[held])):,} classes held out of training.")
        elif (held := chooser.images_of(train, name, fraction, fold)).any():
            notes.append(f"{name}: split by image, so its classes are seen in training, because {why}.")
        if fold and not held.any():
            raise InputError(f"There is no fold {fold} at val_fraction={fraction}. Folds count from 0.")
        copies = train & ~held & chooser.copies_of(held)
        if copies.any():
            notes.append(f"Left out {copies.sum():,} copies of its pictures that have other labels.")
        train[held | copies] = False
        return held

    if test_fraction and not has_own:
        test = hold_out("Test", test_fraction, later=val_fraction)
    if val_fraction and not val.any():
        # Where the user's own test is of known classes, validation should measure the same thing.
        if has_own and test.any() and chooser.known(test, train).mean() > 0.5:
            trial = chooser.images_of(train, "Validation", val_fraction, 0)
            if len(chooser.scorable_classes(trial)) > classes / 2:
                by_class, why = False, "the test classes are in training too"
        if not (val := hold_out("Validation", val_fraction, fold)).any():
            notes.append("No validation, so the last step is kept: the classes are too few and too small.")

    if len(set(chooser.classes[train].tolist())) < 2:
        raise InputError("Training needs at least 2 classes. Add classes, or hold out a smaller fraction.")
    if val.any():
        _require_scorable(chooser, "val", val)
    seen = chooser.known(test, train)
    if has_own and not gallery.any() and not len(chooser.scorable_classes(test)) and seen.any():
        gallery = train
        notes.append("No test image has a match in the test part, so they search the training images.")
    if gallery.any():
        _require_matches(chooser, test, gallery)
    elif test_fraction and (test.any() or not has_own):
        _require_scorable(chooser, "test", test)

    if not samples.benchmark:  # under whatever label
        seen |= chooser.known(test, test & chooser.copies_of(train))
    if has_own and seen.any():
        notes.append(f"{seen.sum():,} of the {len(seen):,} test classes are seen in training.")
    inherited = chooser.trained.classes
    for name, part in (("test", test), ("validation", val)):
        if (known := chooser.known(part, inherited)).any():
            notes.append(
                f"{known.sum():,} of the {len(known):,} {name} classes are not unseen: "
                "the weights from init_from were, or may have been, trained on them."
            )
    if count := (chooser.originals != np.arange(len(samples))).sum():
        effect = "The standard protocol scores them" if samples.benchmark else "They never match each other"
        unit = "image" if samples.vectors is None else "row"
        notes.append(f"Copies of another {unit}: {count:,}. {effect}.")
    if test_fraction and not test.any():
        notes.append("That split has no test part, so there is no test score.")
    if train.all():
        notes.append("Training on everything: nothing is held out, so nothing is scored.")
    rows = dict(zip(PARTS, map(np.flatnonzero, (train, val, test, gallery)), strict=True))
    rows = {name: part for name, part in rows.items() if len(part)}
    return Splits(samples, rows, bool(seen.any() or inherited[test].any()), tuple(notes))


def _require_parts(given: np.ndarray, train: np.ndarray, test: np.ndarray, gallery: np.ndarray) -> None:
    if not train.any():
        raise InputError("The data's own split has no train part. Add one, or remove the split.")
    if gallery.any() and not test.any():
        raise InputError("The split has a gallery and no queries. Mark some images as query.")
    if (given[test] == "query").any() and not gallery.any():
        raise InputError("The split has queries and no gallery. Add one, or mark the queries as test.")


def _require_matches(chooser: HoldOut, test: np.ndarray, gallery: np.ndarray) -> None:
    if not (shared := np.intersect1d(chooser.classes[test], chooser.classes[gallery])).size:
        raise InputError("No query's label is in the gallery, so there is nothing to find. Check the labels.")
    if not np.isin(shared, chooser.scorable_classes(test | gallery)).any():
        raise InputError(
            "The gallery has only copies of the queries, or shots from their own groups or cameras, so there "
            "is nothing to find. Add other shots."
        )


def _require_scorable(chooser: HoldOut, name: str, part: np.ndarray) -> None:
    unit = chooser.unit
    if not part.any():
        problem = f"under {MIN_CLASSES} classes have 2 {unit}, and none has 2 to spare and 2 to keep"
    elif not len(chooser.scorable_classes(part)):
        problem = f"none of its classes has 2 {unit}, so no image has a match to find"
    elif len(np.unique(chooser.classes[part])) < 2:
        problem = "it has one class, so every match would be right"
    else:
        return
    groups = " If a CSV's groups are categories, set data.group_column=null." * unit.startswith("groups")
    cameras = " To ignore a CSV's cameras, set data.camera_column=null." * unit.endswith("cameras")
    raise InputError(
        f"The {name} part cannot be scored: {problem}. Add images, or set data.{name}_fraction=0."
        f"{groups}{cameras}"
    )
