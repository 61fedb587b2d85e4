"""Decode and hash every file once, remember the result, and keep reduced copies of large photos."""

import base64
import hashlib
import io
import json
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL

from metriclab.cache.files import read_cached, write_cached
from metriclab.cache.folders import cache_dir
from metriclab.data.copies import SKETCH, in_threads, sketch_of
from metriclab.data.decoding import Box, BrokenImage, open_image, pixel_box
from metriclab.data.samples import Samples
from metriclab.data.stamps import digest_of, is_settled, stamp_of
from metriclab.data.transforms import LARGE_PIXELS, reduce_large, reduction

VERSION = f"v2-pillow{PIL.__version__}"  # raise it with any change to the decoder or to `_File`

Progress = Callable[[int, int], None]


class _File(NamedTuple):
    stamp: str  # size, mtime and ctime; the last one catches a change that restores the other two
    digest: str
    width: int
    height: int
    sketches: dict[str, str]  # of each box that has been asked for, in base 64


def inspect_files(
    samples: Samples, reduce_to: int | None, progress: Progress | None, revision: int
) -> tuple[Samples, np.ndarray, dict[int, str]]:
    """`samples` with digests and copies set, each row's sketch, and why any row cannot be used."""
    inspector = _Inspector(samples, reduce_to, revision)
    inspector.read_changed(progress)
    digests, copies, problems = [""] * len(samples), [""] * len(samples), {}
    sketches = np.zeros((len(samples), SKETCH**2), np.uint8)
    for row, path in enumerate(inspector.paths):
        file, box = inspector.files[path], samples.box(row)
        if isinstance(file, str):
            problems[row] = file
        elif box and not pixel_box(box, file.width, file.height):
            problems[row] = f"its box lies outside its {file.width}×{file.height} pixels"
        else:
            digests[row], copies[row] = file.digest, inspector.copy_path(file, box)
            sketches[row] = np.frombuffer(base64.b64decode(file.sketches[str(box)]), np.uint8)
    checked = replace(samples, digests=np.array(digests), copies=np.array(copies) if any(copies) else None)
    return checked, sketches, problems


class _Inspector:
    def __init__(self, samples: Samples, reduce_to: int | None, revision: int) -> None:
        self.root, self.reduce_to, self.revision = samples.root, reduce_to, revision
        self.paths: list[str] = samples.paths.tolist()
        self.boxes: dict[str, list[Box | None]] = defaultdict(list)
        for row, path in enumerate(self.paths):
            self.boxes[path].append(samples.box(row))
        self.files: dict[str, _File | str] = {}  # or the reason why it is broken
        root_key = hashlib.sha256(os.fsencode(self.root.resolve())).hexdigest()[:32]
        self.copy_folder = cache_dir("reduced", f"{VERSION}-{root_key}-{reduce_to}")
        self.memory_path = cache_dir("checked", f"{VERSION}-{root_key}") / f"{root_key}.json"

    def read_changed(self, progress: Progress | None) -> None:
        """Fill `files`, from memory where a file is unchanged and its copies are there."""
        memory = self._recall()
        pending = []
        for path, boxes in self.boxes.items():
            known = memory.get(path)
            if known and known.stamp == stamp_of(os.path.join(self.root, path)):  # noqa: PTH118 (for speed)
                copies = (self.copy_path(known, box) for box in boxes)
                sketched = all(str(box) in known.sketches for box in boxes)
                if sketched and all(map(os.path.exists, filter(None, copies))):
                    self.files[path] = known
                    continue
            pending.append(path)
        if not pending:
            return
        learned = {}
        try:
            with warnings.catch_warnings(action="ignore"):
                for done, file in enumerate(in_threads(self._read, pending), 1):
                    self.files[path := pending[done - 1]] = file
                    if isinstance(file, _File) and file.stamp:
                        learned[path] = file
                    if progress and (done % 16 == 0 or done == len(pending)):
                        progress(done, len(pending))
        finally:  # an interrupted check goes on from where it stopped
            if learned:
                # Each entry proves itself by its stamp, so a lost race with another process costs only time.
                write_cached(self.memory_path, json.dumps(self._recall() | learned).encode())

    def copy_path(self, file: _File, box: Box | None) -> str:
        """Where the cropped and reduced copy of a photo belongs, or "" if it needs none."""
        if self.reduce_to is None or file.width * file.height <= LARGE_PIXELS:
            return ""
        if (pixels := pixel_box(box or (0, 0, file.width, file.height), file.width, file.height)) is None:
            return ""
        x0, y0, x1, y1 = pixels
        factor = reduction(x1 - x0, y1 - y0, self.reduce_to)
        if factor == 1 and (x1 - x0, y1 - y0) == (file.width, file.height):
            return ""
        return str(self.copy_folder / f"{file.digest}-{x0}-{y0}-{x1}-{y1}-by{factor}-r{self.revision}.ppm")

    def _recall(self) -> dict[str, _File]:
        entries = json.loads(read_cached(self.memory_path) or "{}")
        return {path: _File(*entry) for path, entry in entries.items()}

    def _read(self, path: str) -> _File | str:
        source = self.root / path
        started, stamp = time.time_ns(), stamp_of(source)
        if not stamp:
            return "not a file" if os.path.exists(source) else "missing"  # noqa: PTH110 (Path.exists can raise)
        try:
            image = open_image(source)
        except BrokenImage as error:
            return error.reason
        file = _File(stamp if is_settled(stamp, started) else "", digest_of(source), *image.size, {})
        if stamp_of(source) != stamp:
            return "changed while it was being read"
        for box in self.boxes[path]:
            cropped = image.crop(pixel_box(box, *image.size)) if box else image
            sketch = sketch_of(reduce_large(cropped, 224))  # for any model; most reuse this decode
            file.sketches[str(box)] = base64.b64encode(sketch).decode()
            if (copy := self.copy_path(file, box)) and self.reduce_to:
                # Stored raw, which loses nothing and is read faster than a small JPEG.
                reduce_large(cropped, self.reduce_to, self.revision).save(raw := io.BytesIO(), "PPM")
                write_cached(Path(copy), raw.getvalue())
        return file
