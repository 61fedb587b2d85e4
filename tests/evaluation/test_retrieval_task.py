import numpy as np
import pytest
from scipy.spatial.distance import cdist

from metriclab.evaluation import Evaluator, RetrievalTask


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_ranks_and_pairs_follow_the_evaluators_rules(clusters, metric):
    vectors, labels = clusters(rows=60, classes=20)
    rules = {"groups": np.arange(60) // 3, "cameras": np.arange(60) % 2}
    groups, cameras = (values[:, None] == values for values in rules.values())
    excluded = groups | (cameras & (labels[:, None] == labels))
    distances = np.where(excluded, np.nan, cdist(vectors, vectors, metric))
    task, queries = RetrievalTask(vectors, labels, metric=metric, **rules), np.arange(60)[::-2]

    rows, map_at_r = task.rank(queries, 100)
    expected = np.where(np.isnan(np.sort(distances)), -1, distances.argsort())
    np.testing.assert_array_equal(rows, expected[queries])
    scores = Evaluator(metric=metric).detailed(vectors, labels, **rules)[1].scores
    assert np.isnan(map_at_r).any()
    np.testing.assert_array_equal(map_at_r, scores["map@r"][queries])
    found = task.pair_scores(*np.indices((60, 60)).reshape(2, -1)).reshape(60, 60)
    np.testing.assert_allclose(found, 1 - distances if metric == "cosine" else distances, atol=1e-5)
