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
from metriclab.data.decoding import Box, BrokenImage, open_image, pixel_box
from metriclab.data.duplicates import PHASH_SIDE, in_threads, perceptual_hash
from metriclab.data.file_changes import digest_of, is_reliable, stat_signature
from metriclab.data.samples import Samples
from metriclab.data.transforms import LARGE_PIXELS, reduce_large, reduction

VERSION = f"v2-pillow{PIL.__version__}"  # raise it with any change to the decoder or to `_File`

Progress = Callable[[int, int], None]


class _File(NamedTuple):
    signature: str  # size, mtime and ctime; the last one catches a change that restores the other two
    digest: str
    width: int
    height: int
    phashes: dict[str, str]  # of each box that has been asked for, in base 64


def inspect_files(
    samples: Samples, reduce_to: int | None, progress: Progress | None, revision: int
) -> tuple[Samples, np.ndarray, dict[int, str]]:
    """`samples` with digests and copies set, each row's perceptual hash, and why any row cannot be used."""
    inspector = _Inspector(samples, reduce_to, revision)
    inspector.read_changed(progress)
    digests, copies, problems = [""] * len(samples), [""] * len(samples), {}
    phashes = np.zeros((len(samples), PHASH_SIDE**2), np.uint8)
    for row, path in enumerate(inspector.paths):
        file, box = inspector.files[path], samples.box(row)
        if isinstance(file, str):
            problems[row] = file
        elif box and not pixel_box(box, file.width, file.height):
            problems[row] = f"its box lies outside its {file.width}×{file.height} pixels"
        else:
            digests[row], copies[row] = file.digest, inspector.copy_path(file, box)
            phashes[row] = np.frombuffer(base64.b64decode(file.phashes[str(box)]), np.uint8)
    checked = replace(
        samples, digests=np.array(digests), reduced_paths=np.array(copies) if any(copies) else None
    )
    return checked, phashes, problems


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
        self.cache_path = cache_dir("checked", f"{VERSION}-{root_key}") / f"{root_key}.json"

    def read_changed(self, progress: Progress | None) -> None:
        """Fill `files`, from the cache where a file is unchanged and its copies are there."""
        cached = self._read_cache()
        pending = []
        for path, boxes in self.boxes.items():
            known = cached.get(path)
            if known and known.signature == stat_signature(os.path.join(self.root, path)):  # noqa: PTH118 (for speed)
                copies = (self.copy_path(known, box) for box in boxes)
                hashed = all(str(box) in known.phashes for box in boxes)
                if hashed and all(map(os.path.exists, filter(None, copies))):
                    self.files[path] = known
                    continue
            pending.append(path)
        if not pending:
            return
        fresh = {}
        try:
            with warnings.catch_warnings(action="ignore"):
                for done, file in enumerate(in_threads(self._read, pending), 1):
                    self.files[path := pending[done - 1]] = file
                    if isinstance(file, _File) and file.signature:
                        fresh[path] = file
                    if progress and (done % 16 == 0 or done == len(pending)):
                        progress(done, len(pending))
        finally:  # an interrupted check goes on from where it stopped
            if fresh:
                # Each entry is checked by its signature, so losing a race with another process is harmless.
                write_cached(self.cache_path, json.dumps(self._read_cache() | fresh).encode())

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

    def _read_cache(self) -> dict[str, _File]:
        entries = json.loads(read_cached(self.cache_path) or "{}")
        return {path: _File(*entry) for path, entry in entries.items()}

    def _read(self, path: str) -> _File | str:
        source = self.root / path
        started, signature = time.time_ns(), stat_signature(source)
        if not signature:
            return "not a file" if os.path.exists(source) else "missing"  # noqa: PTH110 (Path.exists can raise)
        try:
            image = open_image(source)
        except BrokenImage as error:
            return error.reason
        file = _File(signature if is_reliable(signature, started) else "", digest_of(source), *image.size, {})
        if stat_signature(source) != signature:
            return "changed while it was being read"
        for box in self.boxes[path]:
            cropped = image.crop(pixel_box(box, *image.size)) if box else image
            phash = perceptual_hash(reduce_large(cropped, 224))  # for any model; most reuse this decode
            file.phashes[str(box)] = base64.b64encode(phash).decode()
            if (copy := self.copy_path(file, box)) and self.reduce_to:
                # Stored raw, which loses nothing and is read faster than a small JPEG.
                reduce_large(cropped, self.reduce_to, self.revision).save(raw := io.BytesIO(), "PPM")
                write_cached(Path(copy), raw.getvalue())
        return file
