"""Compare a folder or CSV of photos with what an index holds, and embed only what is new."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL.Image import Image

from metriclab.data.decoding import Box, BrokenImage
from metriclab.data.file_changes import digest_of, is_reliable, stat_signature
from metriclab.data.samples import Samples
from metriclab.evaluation.blocks import blocks
from metriclab.serving.entries import SOURCE, Entry
from metriclab.serving.journal import Journal
from metriclab.serving.model import Model, unusable
from metriclab.serving.writing import Contents

_Content = tuple[str, Box | None]
_EDITED = "changed while it was being read"
_ATTEMPTS = 3


@dataclass(frozen=True, eq=False)
class Synchronised:
    """What an index should hold after an update, and which photos were embedded or left out."""

    contents: Contents
    embedded: int = 0
    skipped: tuple[str, ...] = ()  # each photo that cannot be used, and why
    unreachable: tuple[str, ...] = ()  # the paths of those that are kept although they could not be read


def synchronise(model: Model, samples: Samples, old: Contents, prune: bool, journal: Journal) -> Synchronised:
    """What the index should hold now. A vector is known by its photo's bytes and box, whatever its name."""
    listed, known, codes, reasons = _embed_new(model, samples, old, journal)
    held = [(entry, known[entry.content]) for entry in listed if entry.content in known]
    problems = [
        (entry.path, reasons.get(entry.content) or _why_unread(samples.root / entry.path))
        for entry in listed
        if entry.content not in known
    ]
    if not held:
        lines = [f"{path}: {reason}" for path, reason in problems]
        raise unusable(f"None of the images in {samples.root} can be used, so nothing was written:", lines)

    away = [] if prune else _unreachable(samples.root, listed, held, old)
    kept = {entry.path: None for entry, _ in away}
    entries, rows = zip(*held, *away, strict=True)
    folders = [samples.root / name for name in {entry.path.rpartition("/")[0] for entry in entries}]
    above = {str(folder) for inner in folders for folder in (inner, *inner.parents)}
    mounts = [folder for folder in above if os.path.ismount(folder) or (away and folder in old.mounts)]
    skipped = tuple(f"{path}: {reason}" for path, reason in problems if path not in kept)
    contents = replace(
        old, entries=list(entries), codes=codes[list(rows)], root=samples.root, mounts=tuple(sorted(mounts))
    )
    return Synchronised(contents, journal.done, skipped, tuple(kept))


def _embed_new(
    model: Model, samples: Samples, old: Contents, journal: Journal
) -> tuple[list[Entry], dict[_Content, int], np.ndarray, dict[_Content, str]]:
    """The source's entries, each content's row among the codes, those, and why other contents have none."""

    def image(row: int) -> Image:
        """The photo, unless its bytes are no longer those that its vector would be filed under."""
        entry, file = listed[row], samples.root / listed[row].path
        signature, photo = stat_signature(file), samples.image(row)
        with suppress(OSError):
            if (signature == entry.signature or digest_of(file) == entry.digest) and stat_signature(
                file
            ) == signature:
                return photo
        raise BrokenImage(f"{file}: {_EDITED}")

    known = {entry.content: row for row, entry in enumerate(old.entries) if entry.digest}
    known |= {
        content: len(old.codes) + at for at, content in enumerate(journal.contents) if content not in known
    }
    listed, codes = old.entries, np.concatenate([old.codes, old.codec.encode(journal.vectors)])

    def keep(row: int, vector: np.ndarray) -> None:
        journal.append(listed[row].content, vector)

    for _ in range(_ATTEMPTS):
        listed = _list_entries(samples, listed)
        new = {e.content: row for row, e in enumerate(listed) if e.digest and e.content not in known}
        fresh, broken = model.embed_rows(image, np.array(list(new.values())), True, keep)
        reasons = {key: broken[row].rpartition(": ")[2] for key, row in new.items() if row in broken}
        known |= {key: len(codes) + place for place, key in enumerate(new) if key not in reasons}
        codes = np.concatenate([codes, old.codec.encode(fresh)])
        if _EDITED not in reasons.values():
            break
    return listed, known, codes, reasons


def _list_entries(samples: Samples, old: list[Entry]) -> list[Entry]:
    """An entry for each row, with no digest if the file cannot be read."""
    before, paths = {entry.path: entry for entry in old}, samples.paths.tolist()

    def identify(path: str) -> tuple[str, str]:
        file, started = os.path.join(samples.root, path), time.time_ns()  # noqa: PTH118 (for speed)
        if not (signature := stat_signature(file)):
            return "", ""
        if path in before and before[path].signature == signature:
            return before[path].digest, signature
        try:
            return digest_of(Path(file)), signature if is_reliable(signature, started) else ""
        except OSError:
            return "", ""

    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda part: [identify(path) for path in paths[part]], blocks(len(paths), 256))
        files = [file for part in parts for file in part]
    rows = enumerate(zip(paths, samples.labels.tolist(), files, strict=True))
    return [Entry(path, label, samples.box(row), *file) for row, (path, label, file) in rows]


def _unreachable(
    root: Path, listed: list[Entry], held: list[tuple[Entry, int]], old: Contents
) -> list[tuple[Entry, int]]:
    """The old entries, with their rows, whose photos are out of reach and not deleted."""

    @cache
    def is_cut_off(path: Path) -> bool:
        # An absent drive leaves a link to nowhere, or an empty folder or none where it was mounted.
        if (os.path.islink(path) or str(path) in old.mounts) and not _has_contents(path):  # noqa: PTH114
            return True
        return path.parent != path and is_cut_off(path.parent)

    read, unread = ({entry.path for entry in listed if bool(entry.digest) == was} for was in (True, False))
    found = {row for _, row in held}
    return [
        (entry, row)
        for row, entry in enumerate(old.entries)
        if entry.origin == SOURCE
        and entry.path not in read
        and (entry.path in unread or row not in found)
        and (
            is_cut_off(root / entry.path)
            or (entry.path in unread and _why_unread(root / entry.path) != "missing")
        )
    ]


def _has_contents(path: Path) -> bool:
    try:
        return path.is_file() or any(not name.startswith(".") for name in os.listdir(path))  # noqa: PTH208
    except OSError:
        return False


def _why_unread(path: Path) -> str:
    try:
        if not path.is_file():
            path.stat()
            return "not a file"
        path.open("rb").close()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return "missing"
    except OSError as error:
        return error.strerror or "unreadable"
    return "unreadable"
