"""The evaluator's settings, and the function that most callers need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from metriclab.evaluation import metrics
from metriclab.evaluation.inputs import require_choice, require_count
from metriclab.evaluation.neighbours import Search, search
from metriclab.evaluation.results import QueryScores
from metriclab.evaluation.space import NEVER, Metric
from metriclab.evaluation.task import Task

Extra = Literal["map", "mrr"]


@dataclass(frozen=True)
class Evaluator:
    ks: Sequence[int] = (1, 2, 4, 8)
    metric: Metric = "cosine"
    route: Search = "auto"
    extras: Sequence[Extra] = ()

    def __post_init__(self) -> None:
        for k in self.ks:
            require_count("Each K", k, 1)
        require_choice("metric", self.metric, get_args(Metric))
        require_choice("route", self.route, get_args(Search))

    def __call__(self, *data: Any, **named: Any) -> dict[str, Any]:
        return self._score(Task.of(self.metric, *data, **named)).summary()

    def retrieval(self, *data: Any, **named: Any) -> dict[str, Any]:
        scores = replace(self, extras=())(*data, **named)
        return {name: value for name, value in scores.items() if not name.startswith("precision@")}

    def _score(self, task: Task) -> QueryScores:
        scores: dict[str, np.ndarray] = {}
        size = len(task.space.gallery)
        depth = size if self.extras else min(max(*self.ks, 1, int(task.relevant.max())), size)

        def keep(block: np.ndarray, keys: np.ndarray) -> None:
            found = task.gallery_labels.take(keys & task.space.row_mask, mode="clip")
            owner, place = np.nonzero((found == task.labels[block, None]) & (keys != NEVER))
            hits = metrics.Hits(task.relevant[block], owner, place + 1)
            for name, values in metrics.score(hits, self.ks, self.extras).items():
                scores.setdefault(name, np.full(len(task.labels), np.nan))[block] = values

        search(task.space, task.groups, np.flatnonzero(task.relevant), depth, self.route, keep)
        return QueryScores(task.classes, task.labels, task.relevant, scores)


def evaluate(
    embeddings: Any,
    labels: Any,
    gallery: Any = None,
    gallery_labels: Any = None,
    ks: Sequence[int] = (1, 2, 4, 8),
    metric: Metric = "cosine",
    *,
    groups: Any = None,
    gallery_groups: Any = None,
    **settings: Any,
) -> dict[str, Any]:
    return Evaluator(ks, metric, **settings)(
        embeddings, labels, gallery, gallery_labels, groups, gallery_groups
    )
