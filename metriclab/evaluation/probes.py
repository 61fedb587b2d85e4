"""Scores from models fitted on the embeddings: a clustering, and two classifiers.

Each takes the queries and the gallery together, under the task's metric.
"""

import warnings

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import thread_count
from metriclab.evaluation.neighbours import Search, nearest
from metriclab.evaluation.task import Task

_VOTERS = 3
_MOST_SEEDED_CLUSTERS = 1000  # beyond this, k-means++ takes longer than the clustering


def clustering_nmi(task: Task, seed: int) -> float:
    """The normalised mutual information between the labels and as many k-means clusters."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import normalized_mutual_info_score

    vectors, labels, _ = _pooled(task)
    count = len(np.unique(labels))
    start = "k-means++" if count <= _MOST_SEEDED_CLUSTERS else "random"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # duplicates can leave clusters empty
        clusters = KMeans(count, init=start, n_init=1, random_state=seed).fit_predict(vectors)
    return float(normalized_mutual_info_score(labels, clusters))


def knn_accuracy(task: Task, fraction: float, seed: int, route: Search) -> float:
    """The accuracy of a vote among the three nearest fitted rows. The nearest wins a draw."""
    vectors, labels, groups = _pooled(task)
    fitted, scored = split_classes(labels, groups, fraction, seed)
    _, rows = nearest(vectors[scored], vectors[fitted], _VOTERS, task.space.metric, route=route)
    votes = labels[fitted][rows]
    winners = (votes[:, :, None] == votes[:, None, :]).sum(axis=2).argmax(axis=1)
    return float(np.mean(votes[np.arange(len(votes)), winners] == labels[scored]))


def forest_accuracy(task: Task, fraction: float, seed: int) -> float:
    """The accuracy of an alternating decision forest with its default settings."""
    from metriclab.estimators import AlternatingDecisionForest

    vectors, labels, groups = _pooled(task)
    fitted, scored = split_classes(labels, groups, fraction, seed)
    forest = AlternatingDecisionForest(n_jobs=thread_count(), random_state=seed)
    return float(forest.fit(vectors[fitted], labels[fitted]).score(vectors[scored], labels[scored]))


def split_classes(
    labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to fit, about `fraction` of each class's groups, and the rows to score.

    A class keeps at least one group on each side. If it has only one, that is fitted.
    """
    _, first_rows, group_of = np.unique(groups, return_index=True, return_inverse=True)
    width = np.int64(len(groups))
    units, unit_of = np.unique(labels * width + first_rows[group_of], return_inverse=True)
    classes = units // width
    # One draw per group, so that a group with several labels tends to one side in all of them.
    order = np.lexsort((np.random.default_rng(seed).random(width)[units % width], classes))
    sizes = np.bincount(classes)[classes]
    places = order.argsort() - classes.searchsorted(classes)
    fitted = (places < np.maximum(np.minimum(np.rint(fraction * sizes), sizes - 1), 1))[unit_of]
    scored = ~np.isin(groups, groups[fitted])
    if not scored.any():
        raise InputError(
            "The probes have no row to score: every group is needed for fitting. Drop the groups."
        )
    return np.flatnonzero(fitted), np.flatnonzero(scored)


def _pooled(task: Task) -> tuple[np.ndarray, ...]:
    ours = (task.space.queries, task.labels, task.groups.queries)
    theirs = (task.space.gallery, task.gallery_labels, task.groups.gallery)
    return ours if task.space.leave_one_out else tuple(map(np.concatenate, zip(ours, theirs, strict=True)))
