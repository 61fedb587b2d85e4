from collections import Counter

import numpy as np
import pytest

from metriclab.evaluation import RetrievalTask
from metriclab.reports.inspection import confusions, embedding_map, pair_similarities
from metriclab.reports.rankings import Rankings


def task_of(embeddings, labels, groups=None, metric="cosine"):
    return RetrievalTask(np.asarray(embeddings, np.float32), labels, metric=metric, groups=groups)


def test_confusions_match_brute_force():
    points, labels = np.random.default_rng(0).normal(size=(90, 4)), np.array(list("abc") * 30)
    distances = np.linalg.norm(points[:, None] - points, axis=2) + 99 * np.eye(90)
    pairs = Counter(zip(labels, labels[distances.argmin(axis=1)], strict=True))
    found, ranked = confusions(task_of(points, labels, metric="euclidean"), 10)
    assert {(c.label, c.other): c.count for c in found} == {p: n for p, n in pairs.items() if p[0] != p[1]}
    assert [c.count for c in found] == sorted((c.count for c in found), reverse=True)
    assert ({c.queries for c in found}, ranked) == ({30}, 90)


def test_similarities_leave_out_a_query_itself_and_its_group():
    points = 5 * np.array([[1, 0], [1, 0], [0, 1], [-(0.5**0.5), -(0.5**0.5)]])
    positive, negative = pair_similarities(task_of(points, list("aaab"), list("ggxy")))
    assert positive == pytest.approx(0)
    assert negative == pytest.approx(-(0.5**0.5))


def test_the_map_keeps_distinct_classes_apart():
    labels = np.repeat(np.arange(5), 8)
    points = np.eye(5)[labels] + 0.02 * np.random.default_rng(0).normal(size=(40, 5))
    mapped = embedding_map(task_of(points, labels), np.arange(40), 3)
    assert [{row // 8 for row in each.paths} for each in mapped] == [{each.label} for each in mapped]
    coordinates = np.concatenate([each.coordinates for each in mapped])
    nearest = (np.linalg.norm(coordinates[:, None] - coordinates, axis=2) + 9 * np.eye(24)).argmin(axis=1)
    assert (nearest // 8 == np.arange(24) // 8).all()


def test_a_large_task_is_sampled_in_whole_small_classes():
    labels = np.repeat(np.arange(400), 5)
    task = task_of(np.random.default_rng(0).normal(size=(2000, 4)), labels)
    queries = Rankings.of(task, 1, multiplications=0).queries
    assert len(set(queries)) == len(queries) == 200
    assert set(Counter(labels[queries]).values()) == {5}
