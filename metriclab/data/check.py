"""Find what is wrong with a data set before training starts."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from metriclab.data.decoding import REVISION
from metriclab.data.duplicates import find_originals, picture_hashes
from metriclab.data.file_scan import Progress, inspect_files
from metriclab.data.readers.listed_photos import mostly_missing
from metriclab.data.samples import SPLITS, Samples
from metriclab.errors import InputError, listed
from metriclab.messages import counted, keyword, some


@dataclass(frozen=True, eq=False)
class Check:
    """The findings on a data set. Duplicates are given as rows of `samples`."""

    samples: Samples
    broken: tuple[tuple[str, str], ...] = ()  # (path, reason), missing files included
    skipped: bool = False  # whether `samples` is without them
    phashes: np.ndarray | None = None  # each image's perceptual hash

    @property
    def usable(self) -> bool:
        return len(self.samples) > 0 and (self.skipped or not self.broken)

    @cached_property
    def class_sizes(self) -> dict[str, int]:
        return {name: size for name, size in sorted(Counter(self.samples.labels.tolist()).items()) if name}

    @cached_property
    def pictures(self) -> np.ndarray:
        """A hash of each row's picture or vector, by which a model knows what it has trained on."""
        return picture_hashes(self.samples, self.phashes)

    @cached_property
    def duplicates(self) -> list[list[int]]:
        """The sets of rows that are copies of one picture or vector."""
        originals = self.samples.originals
        return [] if originals is None else _sets_by_key(range(len(originals)), originals.tolist())

    @property
    def duplicates_across_labels(self) -> list[list[int]]:
        return [rows for rows in self.duplicates if len(set(self.samples.labels[rows])) > 1]

    @property
    def duplicates_across_splits(self) -> list[list[int]]:
        splits = self.samples.splits
        return [rows for rows in self.duplicates if splits is not None and len(set(splits[rows])) > 1]

    @cached_property
    def similar_labels(self) -> list[list[str]]:
        """The sets of labels that differ only in case, spacing or a final ".0", and may be one class."""
        return _sets_by_key(self.class_sizes, (keyword(name).removesuffix(".0") for name in self.class_sizes))

    @cached_property
    def counts(self) -> dict[str, tuple[int, int]]:
        """The (images, classes) in each part of the source's own split."""
        if self.samples.splits is None:
            return {}
        parts = {name: self.samples.labels[self.samples.splits == name].tolist() for name in SPLITS}
        return {name: (len(labels), len(set(labels))) for name, labels in parts.items() if labels}

    def require_usable(self) -> None:
        """Raise an error that names the broken and missing files, unless they were skipped."""
        if self.usable:
            return
        if self._mostly_missing:
            raise InputError(f"{self._mostly_missing}\nTo use the rest, set data.skip_broken=true.")
        if self.samples.digests is None or not any(self.samples.digests.tolist()):
            heading = f"None of the images can be used. Their paths are relative to {self.samples.root}."
        else:
            heading = (
                f"{counted(len(self.broken), 'image')} in {self.samples.root} cannot be used. "
                "Repair or remove them, or set data.skip_broken=true."
            )
        raise InputError("\n".join([heading, *listed(self._broken_lines)]))

    def warnings(self) -> list[str]:
        """What is worth saying before training starts."""
        lines = [*self.samples.notes, *self._count_mismatch()]
        findings = {
            "{} under several labels": (len(self.duplicates_across_labels), self._unit),
            "{} in several splits": (len(self.duplicates_across_splits), self._unit),
            "{} spelled in several ways": (len(self.similar_labels), "label"),
            f"{{}} with one {self._unit}": (len(self._lone_classes), "class"),
        }
        if found := [text.format(counted(*amount)) for text, amount in findings.items() if amount[0]]:
            lines.append(f"Found {', '.join(found)}. `metriclab check` lists them.")
        if self.broken and self.skipped:
            lines += [f"Skipped {counted(len(self.broken), 'image')}:", *listed(self._broken_lines)]
        return lines

    def lines(self) -> list[str]:
        """The full report."""
        samples, sizes = self.samples, list(self.class_sizes.values())
        lines = [f"{counted(len(samples), self._unit)} of {counted(len(sizes), 'class')} in {samples.root}."]
        lines += [f"  {name}: {self._amounts(*counts)}" for name, counts in self.counts.items()]
        lines += samples.notes
        if samples.benchmark:
            lines += self._count_mismatch() or [f"These are the official counts of {samples.benchmark.name}."]
        if sizes:
            lines.append(f"Class sizes: {min(sizes):,} to {max(sizes):,}, median {np.median(sizes):,g}.")
        lone = f"Classes with one {self._unit}, which serve only as negatives"
        lines += _finding(lone, self._lone_classes)
        spellings = [", ".join(map(repr, names)) for names in self.similar_labels]
        lines += _finding("Labels spelled almost alike, which count as different classes", spellings)
        across_labels, across_splits = self.duplicates_across_labels, self.duplicates_across_splits
        crossing = {rows[0] for rows in across_labels + across_splits}
        within = [rows for rows in self.duplicates if rows[0] not in crossing]
        kinds = {"across labels": across_labels, "across splits": across_splits, "within a class": within}
        for where, sets in kinds.items():
            lines += _finding(f"Copies {where}", [self._describe(rows) for rows in sets])
        if samples.vectors is not None:
            return lines
        heading = "Broken or missing files" + (", skipped" if self.skipped and self.broken else "")
        each = [] if self._mostly_missing else listed(self._broken_lines, len(self.broken))
        return [*lines, f"{heading}: {len(self.broken) or 'none'}", *each]

    @cached_property
    def _mostly_missing(self) -> str:
        stops = self.broken and not self.skipped
        return mostly_missing(self.samples.paths, self.samples.root) if stops else ""

    @property
    def _unit(self) -> str:
        return "image" if self.samples.vectors is None else "vector"

    @property
    def _lone_classes(self) -> list[str]:
        return [name for name, size in self.class_sizes.items() if size == 1]

    def _amounts(self, images: int, classes: int) -> str:
        return f"{counted(images, self._unit)} of {counted(classes, 'class')}"

    def _count_mismatch(self) -> list[str]:
        if (benchmark := self.samples.benchmark) is None:
            return []
        wrong = [
            f"{name} has {self._amounts(*found)}, not {images:,} of {classes:,}"
            for name, images, classes in benchmark.counts
            if (found := self.counts.get(name, (0, 0))) != (images, classes)
        ]
        heading = f"Not the official {benchmark.name}, so scores are not comparable"
        return [f"{heading}: {'; '.join(wrong)}."] if wrong else []

    def _describe(self, rows: list[int]) -> str:
        columns = [column for column in (self.samples.labels, self.samples.splits) if column is not None]
        copies = [f"{self.samples.paths[row]} ({', '.join(c[row] for c in columns)})" for row in rows]
        return some(copies, 5, " = ")

    @property
    def _broken_lines(self) -> list[str]:
        return [f"{path}: {reason}" for path, reason in self.broken]


def check_samples(
    samples: Samples,
    skip_broken: bool = False,
    reduce_to: int | None = None,
    progress: Progress | None = None,
    revision: int = REVISION,
) -> Check:
    """Decode every image that has changed since the last check, and find the copies among `samples`.

    Large photos get a copy in the cache that is reduced for a `Preprocessing` of size `reduce_to` and of
    this `revision`, and for no other. `progress(done, total)` is called only if there are files to read.
    """
    if samples.vectors is not None:
        return Check(replace(samples, originals=find_originals(samples, None)))
    samples, phashes, problems = inspect_files(samples, reduce_to, progress, revision)
    broken = tuple((str(samples.paths[row]), reason) for row, reason in problems.items())
    if skip_broken and problems:
        rows = np.delete(np.arange(len(samples)), list(problems))
        samples, phashes = samples.take(rows), phashes[rows]
    return Check(replace(samples, originals=find_originals(samples, phashes)), broken, skip_broken, phashes)


def _sets_by_key(items: Iterable, keys: Iterable[Hashable]) -> list[list]:
    """The sets of two or more `items` that have one key."""
    sets = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        sets[key].append(item)
    return [each for each in sets.values() if len(each) > 1]


def _finding(heading: str, items: list[str]) -> list[str]:
    return [f"{heading}: {len(items) or 'none'}", *listed(items)]
