"""Scores query by query, and their summaries: overall, by class, and as intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class QueryScores:
    """Every array has one entry per query, in the caller's order. A skipped query's scores are NaN."""

    classes: list[Any]  # the labels as given
    labels: np.ndarray  # positions in `classes`
    relevant: np.ndarray  # R, which is 0 for a skipped query
    scores: dict[str, np.ndarray]

    def means(self) -> dict[str, Any]:
        """Each metric's mean over the scored queries."""
        return {name: float(values[self.relevant > 0].mean()) for name, values in self.scores.items()}

    def counts(self) -> dict[str, int]:
        scored = int(np.count_nonzero(self.relevant))
        return {"queries": scored, "skipped": len(self.relevant) - scored}

    def per_query(self) -> list[dict[str, Any]]:
        """One record per query. A skipped query's scores are None."""
        return self._records(
            self.labels, self.scores, row=np.arange(len(self.labels)), relevant=self.relevant
        )

    def per_class(self) -> list[dict[str, Any]]:
        """One record per label among the queries, in order of first appearance."""
        counts, sums = self._class_totals()
        means = dict(zip(self.scores, sums / np.where(counts > 0, counts, np.nan), strict=True))
        skipped = np.bincount(self.labels) - counts
        return self._records(np.arange(len(counts)), means, queries=counts, skipped=skipped)

    def intervals(self, resamples: int = 1000, seed: int = 0) -> dict[str, list[float]]:
        """95% percentile intervals. Whole classes are redrawn, since their queries are not independent."""
        counts, sums = self._class_totals()
        counts, sums = counts[counts > 0], sums[:, counts > 0]
        random = np.random.default_rng(seed)
        means = np.empty((resamples, len(sums)))
        for mean in means:
            copies = np.bincount(random.integers(len(counts), size=len(counts)), minlength=len(counts))
            mean[:] = sums @ copies / (counts @ copies)
        return dict(zip(self.scores, np.quantile(means, [0.025, 0.975], axis=0).T.tolist(), strict=True))

    def _class_totals(self) -> tuple[np.ndarray, np.ndarray]:
        counts = np.bincount(self.labels, self.relevant > 0).astype(np.int64)
        return counts, np.array([np.bincount(self.labels, np.nan_to_num(v)) for v in self.scores.values()])

    def _records(
        self, labels: np.ndarray, scores: dict[str, np.ndarray], **counts: np.ndarray
    ) -> list[dict[str, Any]]:
        names = [label if isinstance(label, str | int | float) else str(label) for label in self.classes]
        columns: dict[str, list[Any]] = {"label": [names[label] for label in labels]}
        columns |= {name: values.tolist() for name, values in counts.items()}
        for name, values in scores.items():
            columns[name] = [None if value != value else value for value in values.tolist()]
        return [dict(zip(columns, record, strict=True)) for record in zip(*columns.values(), strict=True)]
