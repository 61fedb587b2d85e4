"""A run folder. docs/runs.md describes its files; `run.json` carries the format number for all of them."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from filelock import FileLock, Timeout

from metriclab.data.npz import write_npz
from metriclab.data.samples import Samples
from metriclab.data.splits import Splits
from metriclab.errors import InputError
from metriclab.runs.migrations import migrated_config, migrated_metrics
from metriclab.storage import atomic_write, require_format

FORMAT = 2
SWEEP_FORMAT = 1  # of `sweep.json`


def read_json(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """The JSON object in a stored file, whose format number must be at most `newest`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    require_format(content.get("format") if isinstance(content, dict) else None, newest, path)
    return content


@dataclass(frozen=True)
class RunFolder:
    """The folder of a run, with its settings, scores and curves. `metriclab.train` returns one.

    Nothing is read until it is asked for, and no code from the folder is run. To embed with the run's model,
    give `path` to `metriclab.load`.

    Args:
        path: The folder, as a `pathlib.Path`. It need not exist yet.
    """

    path: Path

    @property
    def started(self) -> bool:
        """Whether a run has begun in this folder."""
        return (self.path / "run.json").is_file()

    @property
    def configured(self) -> bool:
        """Whether the run has stored its config. One that was killed earlier has nothing to resume from."""
        return self.started and (self.path / "config.yaml").is_file()

    @property
    def is_foreign(self) -> bool:
        """Whether something other than a run lies here. Hidden files do not count."""
        return (self.path.is_file() or any(self.path.glob("[!.]*"))) and not self.started

    @property
    def finished(self) -> bool:
        """Whether the run has ended, and has stored its model and its scores."""
        return (self.path / "metrics.json").is_file()

    @property
    def checkpoint(self) -> Path:
        """The path of `last.ckpt`, from which an unfinished run resumes. The file need not exist."""
        return self.path / "last.ckpt"

    @property
    def curves_file(self) -> Path:
        """The path of `curves.csv`, which `curves` reads."""
        return self.path / "curves.csv"

    def config(self) -> dict[str, Any]:
        """Read `config.yaml`.

        Returns:
            The resolved settings as nested dictionaries, in today's format. Nothing is instantiated.

        Raises:
            InputError: The file is damaged.
        """
        path = self.path / "config.yaml"
        try:
            config = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        except yaml.YAMLError as error:
            raise InputError(f"{path} is damaged: {' '.join(str(error).split())}") from error
        if not isinstance(config, dict):
            raise InputError(f"{path} is damaged: it holds no settings.")
        return migrated_config(config)

    def record(self) -> dict[str, Any]:
        """Read `run.json`.

        Returns:
            The run's id, its libraries' versions, and the fingerprint and sizes of its split.

        Raises:
            InputError: The file is damaged, or of a newer format.
        """
        return read_json(self.path / "run.json")

    def splits(self, samples: Samples) -> Splits | None:
        """Apply the run's stored split to its data.

        Args:
            samples: All the rows of the run's data, in the order in which it read them.

        Returns:
            The parts, or None if no split is stored or it has another number of rows.

        Raises:
            InputError: `split.json` is damaged.
        """
        if not (self.configured and (path := self.path / "split.json").is_file()):
            return None
        stored, originals = read_json(path), np.arange(len(samples))
        try:
            if stored["samples"] != len(samples):
                return None
            rows = {part: originals[numbers] for part, numbers in stored["rows"].items()}
            originals[stored["copies"]] = stored["originals"]
            cameras = samples.cameras if stored.get("cameras") else None  # earlier releases read none
            samples = replace(samples, originals=originals, cameras=cameras)
            return Splits(samples, rows, stored["test_classes_seen"], tuple(stored["notes"]))
        except (LookupError, ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: its split is incomplete.") from error

    def metrics(self) -> dict[str, Any]:
        """Read `metrics.json`, which a finished run has.

        Returns:
            A dictionary in which "test" and "val" hold the kept model's scores from 0 to 1, under names such
                as "recall@1" and "map@r". "baseline" holds the test scores before training, and "step" the
                step at which the model was kept.

        Raises:
            InputError: The file is damaged, or of a newer format.
        """
        metrics = read_json(self.path / "metrics.json")
        is_old = "baseline_is" not in metrics and self.configured
        return migrated_metrics(metrics, self.config()) if is_old else metrics

    def curves(self) -> list[dict[str, float]]:
        """Read `curves.csv`.

        Returns:
            A dictionary for each logged row, with its "step" and the values that were logged at that step.
        """
        with self.curves_file.open(newline="", encoding="utf-8") as file:
            return [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]

    def embeddings_file(self, part: str) -> Path:
        """The path of the kept model's embeddings of a part, as `metriclab evaluate` reads them.

        Args:
            part: "val", "test" or "gallery".

        Returns:
            The path of an .npz file, which exists only if the run has that part.
        """
        return self.path / f"{part}.npz"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder for writing, in a `with` block. Forked workers do not keep the lock.

        Raises:
            InputError: Another process holds the lock.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=1)
        except Timeout:
            raise InputError(
                f"Another process is writing to {self.path}. Wait, or choose another run_dir."
            ) from None
        try:
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            yield
        finally:
            lock.release()

    def start(self, config: dict[str, Any], record: dict[str, Any], splits: Splits | None = None) -> None:
        """Write the files with which a run begins.

        Args:
            config: The resolved settings, for `config.yaml`.
            record: The contents of `run.json`.
            splits: The split to store in `split.json`, if there is one.
        """
        # The record goes first: it is what marks the folder as ours to write.
        self._write_json("run.json", record)
        if splits:
            self._write_json("split.json", _as_stored(splits), indent=None)
        self.write_config(config)

    def write_config(self, config: dict[str, Any]) -> None:
        """Replace `config.yaml` in one step.

        Args:
            config: The resolved settings, as plain data.
        """
        text = yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
        with atomic_write(self.path / "config.yaml") as path:
            path.write_text(text, encoding="utf-8")

    def finish(self, metrics: dict[str, Any]) -> None:
        """Write `metrics.json`, which marks the run as finished.

        Args:
            metrics: The scores, as the method `metrics` returns them.
        """
        self._write_json("metrics.json", metrics)

    def _write_json(self, name: str, content: dict[str, Any], indent: int | None = 2) -> None:
        with atomic_write(self.path / name) as path:
            path.write_text(json.dumps({"format": FORMAT} | content, indent=indent) + "\n")


def _as_stored(splits: Splits) -> dict[str, Any]:
    rows = np.arange(len(splits.samples))
    originals = rows if splits.samples.originals is None else splits.samples.originals
    return {
        "classes": {name: sorted(set(part.labels.tolist())) for name, part in splits.parts.items()},
        "test_classes_seen": splits.test_classes_seen,
        "notes": splits.notes,
        "samples": len(rows),
        "cameras": splits.samples.cameras is not None,
        "rows": {name: part.tolist() for name, part in splits.rows.items()},
        "copies": rows[originals != rows].tolist(),
        "originals": originals[originals != rows].tolist(),
    }


def write_embeddings(path: Path, embeddings: np.ndarray, samples: Samples) -> None:
    """Write the N × D `embeddings` of `samples`, as `metriclab evaluate` reads them."""
    columns = ("labels", "paths", "groups", "cameras")
    write_npz(path, embeddings, **{name: getattr(samples, name) for name in columns})
