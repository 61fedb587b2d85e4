import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_curve

from metriclab import evaluate

FARS = [0, 0.001, 0.00101, 0.1, 0.9]


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("setup", ["leave-one-out", "ties", "gallery"])
def test_true_accept_rates_are_points_of_the_roc_curve(clusters, small_blocks, metric, setup):
    vectors, labels = clusters(rows=200, dimensions=16)
    vectors, groups = np.sign(vectors) if setup == "ties" else vectors, np.arange(200) // 3
    counted = np.triu(groups[:, None] != groups)
    if setup == "gallery":
        counted[70:], counted[:, :70] = False, False
        data = (vectors[:70], labels[:70], vectors[70:], labels[70:])
        scores = evaluate(*data, metric=metric, fars=FARS, groups=groups[:70], gallery_groups=groups[70:])
    else:
        scores = evaluate(vectors, labels, metric=metric, fars=FARS, groups=groups)

    same, distances = (labels[:, None] == labels)[counted], cdist(vectors, vectors, metric)[counted]
    false_accepts, true_accepts, _ = roc_curve(same, -distances, drop_intermediate=False)
    for far in FARS:
        assert scores[f"tar@far={far}"] == pytest.approx(true_accepts[false_accepts <= far].max())
