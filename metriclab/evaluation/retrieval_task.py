"""The public view of a retrieval task, for looking at single queries and pairs."""

from typing import Any

import numpy as np

from metriclab.evaluation.distances import EXCLUDED, Metric, MetricDistances
from metriclab.evaluation.metrics import Hits, map_at_r
from metriclab.evaluation.neighbours import search
from metriclab.evaluation.task import Task
from metriclab.range_checks import require_count


class RetrievalTask:
    """Queries and a gallery under the rules of `evaluate`, for inspecting what chosen queries retrieve.

    Unlike `nearest`, it knows the labels and leaves out the rows that groups and cameras exclude. Remove
    junk rows first: here they count as negatives.

    Args:
        embeddings: The queries: an array or tensor of shape (queries, dimensions).
        labels: One label of any type for each query.
        gallery: What the queries search, of shape (gallery rows, dimensions). Without it, each query
            searches all the others.
        gallery_labels: One label for each gallery row.
        metric: "cosine" (default) or "euclidean".
        groups: One id for each query. Rows with a query's id are excluded from its ranking.
        gallery_groups: One id for each gallery row.
        cameras: One id for each query. Rows with both its label and its camera are excluded.
        gallery_cameras: One id for each gallery row.

    Attributes:
        classes: The distinct labels, as they were given.
        labels: Each query's label, as an index into `classes`.
        gallery_labels: Each gallery row's label, as an index into `classes`.
        relevant: Each query's number of positives, R.
        queries: The queries' vectors as they are compared, in float32. For cosine they have length 1, and
            for Euclidean distance they may be shifted and scaled.
        gallery: The gallery's vectors, in the same form.

    Raises:
        InputError: If the data cannot be scored, as for `evaluate`.

    Examples:
        >>> from metriclab.evaluation import RetrievalTask
        >>> task = RetrievalTask([[0], [1], [3], [7]], list("aabb"), metric="euclidean")
        >>> rows, map_at_r = task.rank([0, 2], k=2)
        >>> rows.tolist(), map_at_r.tolist()
        ([[1, 2], [1, 0]], [1.0, 0.0])
    """

    def __init__(
        self,
        embeddings: Any,
        labels: Any,
        gallery: Any = None,
        gallery_labels: Any = None,
        metric: Metric = "cosine",
        *,
        groups: Any = None,
        gallery_groups: Any = None,
        cameras: Any = None,
        gallery_cameras: Any = None,
    ) -> None:
        pairwise = MetricDistances.of(embeddings, gallery, metric)
        task = Task.of(pairwise, labels, gallery_labels, groups, gallery_groups, cameras, gallery_cameras)
        self._task, self.queries, self.gallery = task, pairwise.queries, pairwise.gallery
        self.classes, self.relevant = task.classes, task.relevant
        self.labels, self.gallery_labels = task.labels, task.gallery_labels

    def rank(self, queries: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Rank the gallery for some of the queries.

        Args:
            queries: The queries' row numbers, of shape (N,).
            k: The number of neighbours to return.

        Returns:
            The nearest gallery rows, of shape (N, min(k, gallery rows)), with -1 where exclusions leave too
            few. Then each query's MAP@R, of shape (N,), which is NaN for a query with no positive.

        Raises:
            InputError: If `k` is below 1.
        """
        task, queries = self._task, np.asarray(queries, np.int64)
        k = min(require_count("k", k), len(self.gallery))
        neighbours, scores = np.empty((len(self.labels), k), np.int64), np.empty(len(self.labels))

        def on_block(block: np.ndarray, keys: np.ndarray) -> None:
            rows = np.where(keys == EXCLUDED, -1, keys & task.pairwise.row_mask)
            positive = (self.gallery_labels[rows] == self.labels[block, None]) & (rows >= 0)
            query_index, position = np.nonzero(positive)
            neighbours[block] = rows[:, :k]
            with np.errstate(invalid="ignore"):  # 0 / 0 where R is 0
                scores[block] = map_at_r(Hits(self.relevant[block], query_index, position + 1))

        search(
            task.pairwise, task.groups, queries, int(self.relevant[queries].max(initial=k)), "dense", on_block
        )
        return neighbours[queries], scores[queries]

    def pair_scores(self, queries: Any, rows: Any) -> np.ndarray:
        """Score each of some queries against one gallery row.

        Args:
            queries: The queries' row numbers, of shape (N,).
            rows: A gallery row number for each of them, of shape (N,).

        Returns:
            N cosine similarities or Euclidean distances, with NaN where the row is excluded for the query.
        """
        pairwise, queries, rows = self._task.pairwise, np.asarray(queries), np.asarray(rows)
        scores = pairwise.scores(pairwise.pair_distances(queries, rows))
        return np.where(self._task.groups.excludes(queries, rows), np.nan, scores)
