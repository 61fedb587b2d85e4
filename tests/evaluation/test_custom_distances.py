"""Precomputed distances, and a distance function, against a stable sort."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from metriclab.errors import InputError
from metriclab.evaluation import Evaluator, custom_distances, evaluate
from tests.evaluation import test_ranking
from tests.evaluation.test_ranking import KS, plain_loop

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize("extras", [[], ["map", "mrr"]])
@pytest.mark.parametrize("gallery", [False, True])
@pytest.mark.filterwarnings("ignore:The groups span")
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        [-np.inf, -2.5, -0.0, 0.0, 1e-300, np.inf],
        1 + np.arange(40) * 2.0**-52,
        np.arange(200, dtype=np.uint8),
    ],
    ids=["signs", "last bit", "bytes"],
)
def test_a_matrix_is_ranked_as_by_a_stable_sort(values, grouped, gallery, extras, monkeypatch):
    random = np.random.default_rng(0)
    matrix = random.choice(values, (150, 90 if gallery else 150))
    labels, groups = random.integers(20, size=(2, 150))
    named = {"groups": groups if grouped else None}
    if gallery:
        named |= {"gallery_labels": labels[-90:], "gallery_groups": groups[-90:] if grouped else None}
    before = matrix.copy()
    found = Evaluator(KS, "precomputed", extras=extras).detailed(matrix, labels, **named)[1]
    monkeypatch.setattr(test_ranking, "distances", lambda *_: before)
    expected = plain_loop(None, matrix, labels, matrix if gallery else None, **named)
    for name, scores in found.scores.items():
        np.testing.assert_allclose(scores[found.relevant > 0], expected[name], atol=1e-12)
    assert matrix.tobytes() == before.tobytes()


def test_custom_distances_score_as_the_metric_does(clusters, monkeypatch):
    vectors, labels = clusters()
    vectors, sizes = np.rint(4 * vectors), []
    monkeypatch.setattr(custom_distances, "_BROADCAST", 2**15)

    def shifted(queries, rows):
        sizes.append(queries.size * len(rows))
        return cdist(queries, rows, "sqeuclidean") - 300

    options = {"extras": ["map"], "fars": [0.01, 0.3], "bootstrap": 20}
    for searched in {}, {"gallery": vectors, "gallery_labels": labels}:
        expected = evaluate(vectors, labels, metric="euclidean", **searched, **options)
        assert evaluate(vectors, labels, distance=shifted, **searched, **options) == expected
    assert max(sizes) <= 2**15
    matrix = torch.from_numpy(shifted(vectors, vectors)).fill_diagonal_(np.nan)
    expected = evaluate(vectors, labels, metric="euclidean", **options)
    assert evaluate(matrix, labels, metric="precomputed", **options) == expected
    assert Evaluator().retrieval(vectors, labels, distance=shifted)["map@r"] == expected["map@r"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.eye(4)[:, :3], {}, "not square"),
        (np.eye(4), {"gallery_labels": [0, 1]}, "2 gallery labels for 4"),
        (np.eye(4), {"gallery": np.eye(4), "gallery_labels": [0, 0, 1, 1]}, "neither a gallery"),
        (np.where(np.eye(4, k=1), np.nan, 1), {}, "query 0 to row 1 is NaN"),
        (np.zeros((4, 4)), {}, "identical"),
        (np.eye(4), {"extras": ["nmi"]}, "nmi"),
        (np.eye(4), {"route": "faiss"}, "Use auto"),
        (np.eye(4), {"metric": "cosine", "distance": lambda a, b: a.sum(1)}, "must return the shape"),
    ],
)
def test_what_cannot_be_ranked_is_refused(data, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(data, [0, 0, 1, 1], **{"metric": "precomputed"} | options)
