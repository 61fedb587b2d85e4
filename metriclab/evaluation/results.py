"""Scores query by query, and their summaries: overall, by class, and as intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class QueryScores:
    """Each query's own scores, as `Evaluator.detailed` returns them.

    Every array has shape (queries,), in the order of the input. A query with no positive is skipped.

    Attributes:
        classes: The distinct labels, as they were given.
        labels: Each query's label, as an index into `classes`.
        relevant: Each query's number of positives, R. It is 0 for a skipped query.
        scores: An array for each metric, such as "recall@1". It is NaN for a skipped query.

    Examples:
        >>> from metriclab.evaluation import Evaluator
        >>> _, queries = Evaluator(ks=[1], metric="euclidean").detailed([[0], [1], [3], [7]], list("aabb"))
        >>> queries.scores["recall@1"].tolist()
        [1.0, 1.0, 0.0, 1.0]
        >>> [(record["label"], record["recall@1"]) for record in queries.per_class()]
        [('a', 1.0), ('b', 0.5)]
    """

    classes: list[Any]
    labels: np.ndarray
    relevant: np.ndarray
    scores: dict[str, np.ndarray]

    def means(self) -> dict[str, Any]:
        """Return each metric's mean over the scored queries."""
        return {name: float(values[self.relevant > 0].mean()) for name, values in self.scores.items()}

    def counts(self) -> dict[str, int]:
        """Return the numbers of "queries" scored and of those "skipped"."""
        scored = int(np.count_nonzero(self.relevant))
        return {"queries": scored, "skipped": len(self.relevant) - scored}

    def per_query(self) -> list[dict[str, Any]]:
        """List the scores query by query.

        Returns:
            One record per query: its "label", "row", "relevant" and scores, which are None if it was skipped.
        """
        return self._records(
            self.labels, self.scores, row=np.arange(len(self.labels)), relevant=self.relevant
        )

    def per_class(self) -> list[dict[str, Any]]:
        """Average the scores class by class.

        Returns:
            One record per label among the queries, in order of first appearance: the "label", the numbers of
            "queries" scored and "skipped", and each metric's mean.
        """
        counts, sums = self._class_totals()
        means = dict(zip(self.scores, sums / np.where(counts > 0, counts, np.nan), strict=True))
        skipped = np.bincount(self.labels) - counts
        return self._records(np.arange(len(counts)), means, queries=counts, skipped=skipped)

    def intervals(self, resamples: int = 1000, seed: int = 0) -> dict[str, list[float]]:
        """Bootstrap a 95% percentile interval for each metric's mean.

        Whole classes are resampled, since the queries of one class are not independent.

        Args:
            resamples: The number of bootstrap resamples. Default: 1000.
            seed: Seeds the resampling. Default: 0.

        Returns:
            `[low, high]` for each metric.
        """
        counts, sums = self._class_totals()
        counts, sums = counts[counts > 0], sums[:, counts > 0]
        rng = np.random.default_rng(seed)
        means = np.empty((resamples, len(sums)))
        for mean in means:
            copies = np.bincount(rng.integers(len(counts), size=len(counts)), minlength=len(counts))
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
