"""The evaluator's settings, and the function that most callers need."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from metriclab.data.cameras import wide_groups_note
from metriclab.errors import InputError
from metriclab.evaluation import metrics, probes
from metriclab.evaluation.arrays import distinct_values
from metriclab.evaluation.custom_distances import CustomDistances, Distance
from metriclab.evaluation.distances import Metric, MetricDistances
from metriclab.evaluation.neighbours import Search
from metriclab.evaluation.ranking import Route, rank
from metriclab.evaluation.reranking import METHODS, Rerank
from metriclab.evaluation.results import QueryScores
from metriclab.evaluation.task import Task
from metriclab.evaluation.verification import true_accept_rates
from metriclab.range_checks import is_number, require_choice, require_count, require_within

Comparison = Literal[Metric, "precomputed"]
Extra = Literal["map", "mrr", "nmi", "knn", "forest"]

_MAX_RESAMPLES = 100_000
_MAX_VALUES = {"lambda_value": 1, "qe_alpha": 100}


@dataclass(frozen=True)
class Evaluator:
    """Holds evaluation settings, and scores embeddings with them.

    A call, `retrieval` and `detailed` take the data as `evaluate` does. Use `evaluate` to score once, and an
    `Evaluator` to check the settings early or to reuse them.

    Args:
        ks: The K of each Recall@K and Precision@K. Default: 1, 2, 4 and 8.
        metric: "cosine" (default), "euclidean", or "precomputed" if distances replace the embeddings.
        route: How the search runs: "auto" (default), "faiss", "tiled", "dense" or "gpu". It changes the
            speed and never the result.
        extras: Costlier scores, from "map", "mrr", "nmi" (of k-means clusters), "knn" and "forest" (the
            accuracy of a probe classifier). Default: none.
        fars: False-accept rates, at least 0 and below 1, at which to give the true-accept rate.
            Default: none.
        bootstrap: Resamples of the classes for 95% intervals. The default of 0 gives no intervals.
        probe_fraction: The fraction of each class on which the probes are fitted. Default: 0.5.
        seed: Seeds the bootstrap, k-means and the probes. Default: 0.
        rerank: "k_reciprocal", "query_expansion" or None (default). The scores after re-ranking are added
            as "reranked_recall@1" and so on.
        k1: For k_reciprocal, the neighbours among which rows must be reciprocal. None means 20.
        k2: For k_reciprocal, the neighbours over which a row's encoding is averaged. None means 6.
        lambda_value: For k_reciprocal, the weight of the original distance, from 0 to 1. None means 0.3.
        qe_k: For query_expansion, the neighbours that are averaged into each row. None means 10.
        qe_alpha: For query_expansion, the power of the similarity that weights a neighbour. None means 3.

    Raises:
        InputError: If a setting is out of range, or belongs to a re-ranking method that was not chosen.

    Examples:
        >>> from metriclab.evaluation import Evaluator
        >>> evaluator = Evaluator(ks=[1], metric="euclidean", extras=["mrr"])
        >>> scores = evaluator([[0], [1], [3], [7]], ["a", "a", "b", "b"])
        >>> scores["recall@1"], round(scores["mrr"], 2)
        (0.75, 0.83)
    """

    ks: Sequence[int] = (1, 2, 4, 8)
    metric: Comparison = "cosine"
    route: Route = "auto"
    extras: Sequence[Extra] = ()
    fars: Sequence[float] = ()
    bootstrap: int = 0
    probe_fraction: float = 0.5
    seed: int = 0
    rerank: Rerank | None = None
    k1: int | None = None
    k2: int | None = None
    lambda_value: float | None = None
    qe_k: int | None = None
    qe_alpha: float | None = None

    def __post_init__(self) -> None:
        for name, example in [("ks", [1, 10]), ("extras", ["map"]), ("fars", [0.001])]:
            object.__setattr__(self, name, distinct_values(name, getattr(self, name), example))
        for k in self.ks:
            require_count("Each K", k)
        for extra in self.extras:
            require_choice("extra score", extra, get_args(Extra))
        for far in self.fars:
            if not (is_number(far) and 0 <= far < 1):
                raise InputError(f"A false-accept rate must be at least 0 and below 1, not {far!r}.")
        if not (is_number(self.probe_fraction) and 0 < self.probe_fraction < 1):
            raise InputError(f"probe_fraction must lie between 0 and 1, not {self.probe_fraction!r}.")
        require_choice("metric", self.metric, get_args(Comparison))
        require_choice("route", self.route, get_args(Route))
        require_count("bootstrap", self.bootstrap, 0, _MAX_RESAMPLES)
        require_count("seed", self.seed, 0, 2**32 - 1)
        if self.rerank is not None:
            require_choice("rerank", self.rerank, METHODS)
        for method in METHODS:
            for name, value in self._settings_of(method).items():
                if method != self.rerank:
                    raise InputError(f"{name} is a setting of rerank={method}. Choose that, or leave it out.")
                if name in _MAX_VALUES:
                    require_within(name, value, 0, _MAX_VALUES[name])
                else:
                    require_count(name, value)

    def __call__(self, *data: Any, **named: Any) -> dict[str, Any]:
        """Compute every score that the settings ask for.

        Args:
            *data: `embeddings` and `labels`, then optionally `gallery`, `gallery_labels`, `groups` and
                `gallery_groups`, as for `evaluate`.
            **named: Any of those by name, and `cameras`, `gallery_cameras`, `junk`, `distractors` and
                `distance`.

        Returns:
            The dictionary that `evaluate` describes.

        Raises:
            InputError: If the data cannot be scored, as for `evaluate`.
        """
        return self.detailed(*data, **named)[0]

    def retrieval(self, *data: Any, **named: Any) -> dict[str, Any]:
        """Compute only the cheap scores that validation needs, with no re-ranking.

        Args:
            *data: `embeddings` and `labels`, then optionally `gallery`, `gallery_labels`, `groups` and
                `gallery_groups`, as for `evaluate`.
            **named: Any of those by name, and `cameras`, `gallery_cameras`, `junk`, `distractors` and
                `distance`.

        Returns:
            "recall@K" for each K, "r_precision", "map@r", "queries" and "skipped".

        Raises:
            InputError: If the data cannot be scored, as for `evaluate`.
        """
        queries = self._query_scores(self._task(*data, **named), (), None)
        scores = queries.means() | queries.counts()
        return {name: value for name, value in scores.items() if not name.startswith("precision@")}

    def detailed(self, *data: Any, **named: Any) -> tuple[dict[str, Any], QueryScores]:
        """Compute every score, and keep each query's own.

        Args:
            *data: `embeddings` and `labels`, then optionally `gallery`, `gallery_labels`, `groups` and
                `gallery_groups`, as for `evaluate`.
            **named: Any of those by name, and `cameras`, `gallery_cameras`, `junk`, `distractors` and
                `distance`.

        Returns:
            The dictionary that a call returns, and the `QueryScores` behind it.

        Raises:
            InputError: If the data cannot be scored, as for `evaluate`.
        """
        task = self._task(*data, **named)
        for note in wide_groups_note(task.gallery_labels, task.groups.gallery):
            warnings.warn(note, stacklevel=3)
        overall = self._overall_scores(task)
        extras = self.extras if named.get("cameras") is None else (*self.extras, "map")
        queries = self._query_scores(task, extras, self.rerank)
        summary = queries.means() | overall | queries.counts()
        if self.bootstrap:
            summary["intervals"] = queries.intervals(self.bootstrap, self.seed)
        return summary, queries

    def _task(
        self,
        embeddings: Any,
        labels: Any,
        gallery: Any = None,
        gallery_labels: Any = None,
        groups: Any = None,
        gallery_groups: Any = None,
        *,
        distance: Distance | None = None,
        **protocol: Any,
    ) -> Task:
        pairwise = self._pairwise(embeddings, gallery, distance, labels, gallery_labels)
        return Task.of(pairwise, labels, gallery_labels, groups, gallery_groups, **protocol)

    def _pairwise(
        self, data: Any, gallery: Any, distance: Distance | None, labels: Any, gallery_labels: Any
    ) -> MetricDistances | CustomDistances:
        if self.metric != "precomputed" and distance is None:
            return MetricDistances.of(data, gallery, self.metric)
        if self.route in ("faiss", "gpu"):
            raise InputError(f"The {self.route} route knows only cosine and Euclidean distances. Use auto.")
        if unsupported := [extra for extra in self.extras if extra not in metrics.WHOLE_RANKING]:
            raise InputError(
                f"The {unsupported[0]} score needs the cosine or Euclidean metric. Leave it out."
            )
        if self.metric != "precomputed" and distance is not None:
            return CustomDistances.of_function(distance, data, gallery)
        if gallery is not None or distance is not None:
            raise InputError(
                "Precomputed distances take neither a gallery nor a distance. "
                "Give one matrix of queries × gallery rows, and gallery_labels."
            )
        return CustomDistances.of_matrix(data, labels, gallery_labels)

    def _settings_of(self, method: str) -> dict[str, Any]:
        return {name: value for name in METHODS[method][1] if (value := getattr(self, name)) is not None}

    def _query_scores(self, task: Task, extras: Sequence[str], rerank: Rerank | None) -> QueryScores:
        scores: dict[str, np.ndarray] = {}
        plain, positions = task.without(*task.junk), np.flatnonzero(~np.isin(task.labels, task.junk))
        rankings = {"": plain}
        if rerank:
            pairwise = METHODS[rerank][0](plain.pairwise, **self._settings_of(rerank))
            rankings["reranked_"] = replace(plain, pairwise=pairwise)

        def on_block(prefix: str, queries: np.ndarray, hits: metrics.Hits) -> None:
            for name, values in metrics.score(hits, self.ks, extras).items():
                if (key := prefix + name) not in scores:
                    scores.setdefault(key, np.full(len(task.labels), np.nan))  # atomic among threads
                scores[key][positions[queries]] = values

        whole_ranking = any(extra in metrics.WHOLE_RANKING for extra in extras)
        depth = len(plain.gallery_labels) if whole_ranking else max(self.ks, default=1)
        for prefix, ranked in rankings.items():
            rank(ranked, depth, self.route, partial(on_block, prefix))
        return QueryScores(task.classes, task.labels, task.relevant, scores)

    def _overall_scores(self, task: Task) -> dict[str, float]:
        rates = true_accept_rates(task.without(*task.junk), self.fars) if self.fars else {}
        scores, task = {}, task.without(*task.junk, *task.distractors)
        if "forest" in self.extras:
            scores["forest_accuracy"] = probes.forest_accuracy(task, self.probe_fraction, self.seed)
        if "knn" in self.extras:
            route: Search = "faiss" if self.route == "faiss" else "dense"
            scores["knn_accuracy"] = probes.knn_accuracy(task, self.probe_fraction, self.seed, route)
        if "nmi" in self.extras:
            scores["nmi"] = probes.clustering_nmi(task, self.seed)
        return scores | rates


def evaluate(
    embeddings: Any,
    labels: Any,
    gallery: Any = None,
    gallery_labels: Any = None,
    ks: Sequence[int] = (1, 2, 4, 8),
    metric: Comparison = "cosine",
    *,
    groups: Any = None,
    gallery_groups: Any = None,
    cameras: Any = None,
    gallery_cameras: Any = None,
    junk: Iterable[Any] | None = None,
    distractors: Iterable[Any] | None = None,
    rerank: Rerank | None = None,
    distance: Distance | None = None,
    per_class: bool = False,
    per_query: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Compute exact retrieval scores for embeddings.

    Args:
        embeddings: The queries: an array or tensor of shape (items, dimensions).
        labels: One label of any type for each query.
        gallery: What the queries search, of shape (gallery rows, dimensions). Without it, each query
            searches all the others (leave-one-out).
        gallery_labels: One label for each gallery row.
        ks: The K of each Recall@K and Precision@K. Default: 1, 2, 4 and 8.
        metric: "cosine" (default), "euclidean" or "precomputed". With the last, `embeddings` holds
            distances, smaller being nearer: a square matrix, or queries × gallery rows if there are
            `gallery_labels`. To be re-ranked, it must be square, with the queries before the gallery rows.
        groups: One id for each query. Rows with a query's id are excluded from its ranking.
        gallery_groups: One id for each gallery row.
        cameras: One id for each query. Rows with both its label and its camera are excluded from its
            ranking. Adds "map" to the scores.
        gallery_cameras: One id for each gallery row.
        junk: Labels whose rows are left out altogether. With cameras, the default is -1 and "junk".
        distractors: Labels whose rows are negatives, and never queries. With cameras, the default is
            "distractor".
        rerank: "k_reciprocal" or "query_expansion". Each score of the ranking is given again for the new
            one, as "reranked_recall@1" and so on.
        distance: Replaces the metric. It is called with blocks of B queries and M gallery rows as NumPy
            arrays, and returns B × M distances.
        per_class: Add "per_class", a list with one record per label.
        per_query: Add "per_query", a list with one record per query.
        **settings: Other fields of `Evaluator`, such as `extras=["map"]` or `bootstrap=1000`.

    Returns:
        A dictionary that is ready for JSON, with scores as fractions. It holds "recall@K" and "precision@K"
        for each K, "r_precision", "map@r", and the numbers of "queries" scored and of those "skipped"
        because nothing in the gallery has their label. The settings can add "map", "mrr", "nmi",
        "knn_accuracy", "forest_accuracy", "tar@far=F" and "intervals".

    Raises:
        InputError: If shapes disagree, an embedding is not finite (or all zeros, under cosine), a label is
            blank, all embeddings are identical, no query has a positive, or a setting is out of range.

    Examples:
        >>> from metriclab import evaluate
        >>> embeddings = [[1.0, 0.0], [0.9, 0.1], [0.0, 1.0], [0.8, 0.6]]
        >>> scores = evaluate(embeddings, ["cat", "cat", "dog", "dog"], ks=[1])
        >>> scores["recall@1"], scores["map@r"], scores["queries"]
        (0.75, 0.75, 4)
    """
    data = embeddings, labels, gallery, gallery_labels, groups, gallery_groups
    protocol = {
        "cameras": cameras,
        "gallery_cameras": gallery_cameras,
        "junk": junk,
        "distractors": distractors,
    }
    evaluator = Evaluator(ks, metric, rerank=rerank, **settings)
    summary, queries = evaluator.detailed(*data, distance=distance, **protocol)
    if per_class:
        summary["per_class"] = queries.per_class()
    if per_query:
        summary["per_query"] = queries.per_query()
    return summary
