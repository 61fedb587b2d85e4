"""Scores from models fitted on the embeddings: a clustering, and two classifiers.

Each takes the queries and the gallery together, under the task's metric.
"""

import warnings

import numpy as np

from metriclab.errors import InputError
from metriclab.evaluation.blocks import thread_count
from metriclab.evaluation.neighbours import Search, nearest
from metriclab.evaluation.task import Task

_NEIGHBOURS = 3
_MAX_KMEANS_PLUS_PLUS_CLUSTERS = 1000  # beyond this, k-means++ takes longer than the clustering


def clustering_nmi(task: Task, seed: int) -> float:
    """The normalised mutual information between the labels and as many k-means clusters."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import normalized_mutual_info_score

    vectors, labels, _ = _queries_and_gallery(task)
    count = len(np.unique(labels))
    start = "k-means++" if count <= _MAX_KMEANS_PLUS_PLUS_CLUSTERS else "random"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # duplicates can leave clusters empty
        clusters = KMeans(count, init=start, n_init=1, random_state=seed).fit_predict(vectors)
    return float(normalized_mutual_info_score(labels, clusters))


def knn_accuracy(task: Task, fraction: float, seed: int, route: Search) -> float:
    """The accuracy of a vote among the three nearest training rows. The nearest wins a tie."""
    vectors, labels, groups = _queries_and_gallery(task)
    train, test = split_classes(labels, groups, fraction, seed)
    _, rows = nearest(vectors[test], vectors[train], _NEIGHBOURS, task.pairwise.metric, route=route)
    votes = labels[train][rows]
    winners = (votes[:, :, None] == votes[:, None, :]).sum(axis=2).argmax(axis=1)
    return float(np.mean(votes[np.arange(len(votes)), winners] == labels[test]))


def forest_accuracy(task: Task, fraction: float, seed: int) -> float:
    """The accuracy of an alternating decision forest with its default settings."""
    from metriclab.estimators import AlternatingDecisionForest

    vectors, labels, groups = _queries_and_gallery(task)
    train, test = split_classes(labels, groups, fraction, seed)
    forest = AlternatingDecisionForest(n_jobs=thread_count(), random_state=seed)
    return float(forest.fit(vectors[train], labels[train]).score(vectors[test], labels[test]))


def split_classes(
    labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The training rows, about `fraction` of each class's groups, and the test rows.

    A class keeps at least one group on each side. If it has only one, that is for training.
    """
    _, first_rows, group_of = np.unique(groups, return_index=True, return_inverse=True)
    width = np.int64(len(groups))
    units, unit_of = np.unique(labels * width + first_rows[group_of], return_inverse=True)
    classes = units // width
    # One draw per group, so that a group with several labels tends to one side in all of them.
    order = np.lexsort((np.random.default_rng(seed).random(width)[units % width], classes))
    sizes = np.bincount(classes)[classes]
    positions = order.argsort() - classes.searchsorted(classes)
    train = (positions < np.maximum(np.minimum(np.rint(fraction * sizes), sizes - 1), 1))[unit_of]
    test = ~np.isin(groups, groups[train])
    if not test.any():
        raise InputError(
            "The probes have no row to score: every group is needed for fitting. Drop the groups."
        )
    return np.flatnonzero(train), np.flatnonzero(test)


def _queries_and_gallery(task: Task) -> tuple[np.ndarray, ...]:
    queries = (task.pairwise.queries, task.labels, task.groups.queries)
    gallery = (task.pairwise.gallery, task.gallery_labels, task.groups.gallery)
    return (
        queries
        if task.pairwise.leave_one_out
        else tuple(map(np.concatenate, zip(queries, gallery, strict=True)))
    )
