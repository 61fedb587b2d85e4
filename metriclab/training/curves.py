"""The logged values, as a CSV file with one line for each logged step."""

import csv
from collections.abc import Iterable
from pathlib import Path

from metriclab.storage import replacing


class Curves:
    """The rows also go into the checkpoint, so a resumed run's file has no gaps and no repeats."""

    def __init__(self, path: Path, rows: Iterable[dict[str, float]] = ()) -> None:
        self.path, self.rows = path, list(rows)
        self._rewrite()

    def add(self, row: dict[str, float]) -> None:
        self.rows.append(row)
        if row.keys() - self.columns:
            self._rewrite()
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns).writerow(row)

    def _rewrite(self) -> None:
        self.columns = list(dict.fromkeys(["step", *(name for row in self.rows for name in row)]))
        with replacing(self.path) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writeheader()
            writer.writerows(self.rows)
