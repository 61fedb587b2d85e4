"""The embeddings of an update so far, kept beside the index so that a kill does not lose them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from metriclab.data.decoding import Box
from metriclab.runs.archive import frame, unframe
from metriclab.serving.model import Model


class Journal:
    """An append-only file of embeddings. `contents` and `vectors` are what earlier attempts left in it."""

    def __init__(self, file: BinaryIO, model: Model) -> None:
        self._file, self.done = file, 0
        identity = f"{model.fingerprint} {model.graph_precision}".encode()
        file.seek(0)
        records = list(unframe(file.read()))
        records = records if records[:1] == [identity] else []
        file.truncate(sum(len(frame(record)) for record in records))
        file.write(b"" if records else frame(identity))
        rows = [record.partition(b"\n") for record in records[1:]]
        self.contents = [(digest, box and tuple(box)) for digest, box in (json.loads(row[0]) for row in rows)]
        self.vectors = np.frombuffer(b"".join(row[2] for row in rows), np.float32).reshape(-1, model.dim)

    def append(self, content: tuple[str, Box | None], vector: np.ndarray) -> None:
        self._file.write(frame(json.dumps(content).encode() + b"\n" + vector.tobytes()))
        self._file.flush()
        self.done += 1


@contextmanager
def open_journal(index: Path, model: Model) -> Iterator[Journal]:
    """The journal of `index`. It is deleted once the update has succeeded, or if it holds nothing."""
    path, worth_keeping = index.with_name(f".{index.name}.work"), True
    try:
        with path.open("a+b") as file:
            journal = Journal(file, model)
            try:
                yield journal
            finally:
                worth_keeping = bool(journal.done or journal.contents)
        worth_keeping = False
    finally:
        if not worth_keeping:
            path.unlink()
