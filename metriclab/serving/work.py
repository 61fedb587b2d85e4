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


class Work:
    """`contents` and `vectors` are what earlier tries with this model left."""

    def __init__(self, file: BinaryIO, model: Model) -> None:
        self._file, self.done = file, 0
        maker = f"{model.fingerprint} {model.graph_precision}".encode()
        file.seek(0)
        records = list(unframe(file.read()))
        records = records if records[:1] == [maker] else []
        file.truncate(sum(len(frame(record)) for record in records))
        file.write(b"" if records else frame(maker))
        rows = [record.partition(b"\n") for record in records[1:]]
        self.contents = [(digest, box and tuple(box)) for digest, box in (json.loads(row[0]) for row in rows)]
        self.vectors = np.frombuffer(b"".join(row[2] for row in rows), np.float32).reshape(-1, model.dim)

    def keep(self, content: tuple[str, Box | None], vector: np.ndarray) -> None:
        self._file.write(frame(json.dumps(content).encode() + b"\n" + vector.tobytes()))
        self._file.flush()
        self.done += 1


@contextmanager
def work_for(index: Path, model: Model) -> Iterator[Work]:
    """Its file goes once the update has ended well, or if it holds nothing."""
    path, worth_keeping = index.with_name(f".{index.name}.work"), True
    try:
        with path.open("a+b") as file:
            work = Work(file, model)
            try:
                yield work
            finally:
                worth_keeping = bool(work.done or work.contents)
        worth_keeping = False
    finally:
        if not worth_keeping:
            path.unlink()
