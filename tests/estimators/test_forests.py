"""The forests as a user meets them."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.datasets import make_blobs, make_classification, make_friedman1
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from metriclab.estimators.forests import AlternatingDecisionForest as Classifier
from metriclab.estimators.forests import AlternatingRegressionForest as Regressor
from metriclab.estimators.forests.base import feature_count

both = pytest.mark.parametrize("Forest", [Classifier, Regressor])


def table(n_rows=300):
    """Only columns 1 and 3 matter, and column 4 is constant."""
    X = np.random.default_rng(0).normal(size=(n_rows, 6))
    X[:, 4] = 7
    return X, (X[:, 1] > 0) + 2 * (X[:, 3] > 0.3)


def output(forest, X):
    return getattr(forest, "predict_proba", forest.predict)(X)


@both
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(Forest):
    results = check_estimator(Forest(n_estimators=10))
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(
    ("forest", "n_classes"),
    [
        (Classifier(), 5),
        (Classifier(), 400),
        (Regressor(), 50),
        (Regressor(loss="huber", criterion="gaussian"), 50),
    ],
)
def test_a_seed_gives_the_same_model_for_any_number_of_threads(forest, n_classes):
    X, y = make_blobs(3000, 20, centers=n_classes, cluster_std=12, random_state=0)
    forest.set_params(n_estimators=20)
    one, *others, reseeded = (
        output(forest.set_params(n_jobs=n_jobs, random_state=seed).fit(X, y), X + 3)
        for n_jobs, seed in [(1, 0), (2, 0), (7, 0), (1, 1)]
    )
    for other in others:
        np.testing.assert_array_equal(one, other)
    assert not np.array_equal(one, reseeded)


@pytest.mark.parametrize("loss", ["exponential", "logit", "savage", "tangent"])
def test_alternation_beats_the_control_in_classification(loss):
    X, y = make_classification(5000, 20, n_informative=10, n_classes=4, class_sep=1.5, random_state=0)

    def errors(alternating):
        forests = (Classifier(30, 6, loss, alternating, random_state=seed) for seed in range(5))
        return [1 - forest.fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) for forest in forests]

    assert np.mean(errors(True)) < np.mean(errors(False))


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber"])
def test_alternation_beats_the_control_in_regression(loss):
    X, y = make_friedman1(2000, noise=1, random_state=0)

    def scores(alternating):
        forests = (Regressor(30, loss=loss, alternating=alternating, random_state=seed) for seed in range(5))
        return [forest.fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) for forest in forests]

    assert min(scores(True)) > max(scores(False))


def test_alternation_beats_the_control_on_usps(real_data):
    usps = np.load(real_data / "tables" / "usps.npz")
    X, y = usps["x_train"], usps["y_train"]

    def accuracy(alternating):
        forests = (Classifier(40, 10, alternating=alternating, random_state=seed) for seed in range(4))
        return np.mean([forest.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) for forest in forests])

    assert accuracy(True) > accuracy(False) > 0.94


@pytest.mark.parametrize("loss", ["absolute", "huber"])
def test_robust_losses_resist_wild_targets(loss):
    X, y = make_friedman1(1500, random_state=0)
    wild = y[:1000] + 100 * (np.arange(1000) % 20 == 0)
    robust, squared = (
        Regressor(30, loss=name, random_state=0).fit(X[:1000], wild) for name in (loss, "squared")
    )
    assert (
        np.abs(robust.predict(X[1000:]) - y[1000:]).mean()
        < np.abs(squared.predict(X[1000:]) - y[1000:]).mean() / 2
    )


@both
def test_predictions_by_depth_are_those_of_shallower_forests(Forest):
    X, y = table()
    forest = Forest(10, 4, random_state=0).fit(X, y)
    stages = list(forest.staged_predict(X))
    assert len(stages) == forest.depth_ == 4
    for depth, stage in enumerate(stages, 1):
        np.testing.assert_array_equal(stage, Forest(10, depth, random_state=0).fit(X, y).predict(X))
    np.testing.assert_array_equal(forest.predict(X, depth=99), stages[-1])


def test_probabilities_by_depth():
    X, y = table()
    first, *_, last = Classifier(10, 4, random_state=0).fit(X, y).staged_predict_proba(X)
    np.testing.assert_allclose(first, Classifier(10, 1, random_state=0).fit(X, y).predict_proba(X))
    np.testing.assert_allclose(last.sum(axis=1), 1)


@both
def test_similarity_is_the_fraction_of_trees_with_a_common_leaf(Forest):
    X, y = table()
    forest = Forest(9, random_state=0).fit(X, y)
    leaves = forest.apply(X)
    assert leaves.shape == (300, 9)
    expected = (leaves[:, None] == leaves).mean(axis=2)
    np.testing.assert_array_equal(forest.similarity(X), expected)
    np.testing.assert_array_equal(forest.similarity(X[:5], X[20:50]), expected[:5, 20:50])
    assert (forest.similarity(X[:5], depth=0) == 1).all()


@both
def test_importances_find_the_columns_that_matter(Forest):
    importances = Forest(random_state=0).fit(*table(1000)).feature_importances_
    assert importances.sum() == pytest.approx(1)
    assert importances[[1, 3]].min() > 3 * importances[[0, 2, 5]].max()
    assert importances[4] == 0


@pytest.mark.parametrize(
    ("max_features", "n_columns", "expected"),
    [("auto", 16, 4), ("auto", 128, 16), ("auto", 1024, 64), ("log2", 1, 1), (0.5, 10, 5), (99, 10, 10)],
)
def test_feature_count(max_features, n_columns, expected):
    assert feature_count(max_features, n_columns) == expected


def test_pairs_follow_a_diagonal_boundary():
    X = np.random.default_rng(0).uniform(size=(2000, 2))
    y = X[:, 0] > X[:, 1]
    stump = Classifier(1, 1, max_features=2, n_thresholds=100, random_state=0)
    assert stump.set_params(pair_share=1).fit(X, y).score(X, y) > 0.97
    assert stump.set_params(pair_share=0).fit(X, y).score(X, y) < 0.8


@both
def test_leaves_respect_the_size_limits(Forest):
    X, y = table()
    y = np.random.default_rng(0).permutation(y)
    leaves = Forest(5, None, min_samples_leaf=7, random_state=0).fit(X, y).apply(X)
    assert np.unique(leaves, return_counts=True)[1].min() == 7
    assert Forest(5, min_samples_split=300).fit(X, y).depth_ == 1
    assert Forest(5, min_samples_split=301).fit(X, y).depth_ == 0


@both
@pytest.mark.parametrize(
    "change",
    [
        lambda X: X * 1e-300,
        lambda X: X * 2e307,
        lambda X: X + 1.7e9,
        lambda X: np.exp(8 * X),
        lambda X: np.where(np.arange(len(X))[:, None] == 0, 1e30, X),
        lambda X: np.hstack([X, np.zeros((len(X), 400))]),
        lambda X: csr_array(X.astype(np.float32)),
        lambda X: np.asfortranarray((X * 100).astype(np.int16)),
    ],
    ids=["tiny", "huge", "timestamps", "skewed", "outlier", "constants", "sparse", "integers"],
)
@pytest.mark.filterwarnings("error")
def test_awkward_columns(Forest, change):
    X, y = table(900)
    X = change(X)
    assert Forest(30, random_state=0).fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.9


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_regression_does_not_depend_on_the_targets_units(scale):
    X, y = make_friedman1(200, random_state=0)
    plain, scaled = (Regressor(10, 3, random_state=0).fit(X, y * factor).predict(X) for factor in (1, scale))
    np.testing.assert_allclose(scaled / scale, plain)


@both
def test_tables_with_nothing_to_learn(Forest):
    X, y = table(20)
    assert (Forest(3).fit(X, np.full(20, 5)).predict(X) == 5).all()
    assert (Forest(3).fit(X[:1], [5]).predict(X) == 5).all()
    forest = Forest(3).fit(np.ones_like(X), y)
    assert forest.depth_ == 0
    assert not forest.feature_importances_.any()
    np.testing.assert_allclose(
        output(forest, X)[0], np.bincount(y) / 20 if Forest is Classifier else y.mean()
    )


@pytest.mark.parametrize("names", [["007", "7", "7.0", "NA"], 2**60 + np.arange(4), [-1.0, 0.0, 3.0, 8.0]])
def test_labels_come_back_as_given(names):
    X, y = table()
    labels = pd.Series(np.array(names)[y])
    assert Classifier(10, random_state=0).fit(X, labels).predict(X).tolist() == labels.tolist()


def test_vector_targets_keep_their_shape():
    X, y = table()
    targets = np.c_[y, 1000 * X[:, 0], np.full(300, 2.5)]
    predicted = Regressor(20, random_state=0).fit(X, targets).predict(X)
    assert (np.abs(predicted - targets).mean(axis=0) <= 0.2 * targets.std(axis=0)).all()
    assert Regressor(2).fit(X, targets[:, :1]).predict(X).shape == (300, 1)


def test_memory_does_not_grow_with_the_number_of_classes():
    X, y = make_blobs(10_000, 16, centers=5000, cluster_std=0.5, random_state=0)
    Classifier(1).fit(X[:500], y[:500]).predict(X[:1])  # compiles
    tracemalloc.start()
    forest = Classifier(5, n_jobs=1, random_state=0).fit(X, y)
    accuracy = forest.score(X + 0.1, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accuracy > 0.9
    assert peak < 30e6  # rows × classes would take 200 MB in float32
    assert len(pickle.dumps(forest)) < 5e6


def test_parallel_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), Classifier(5, random_state=0))
    search = GridSearchCV(pipeline, {"alternatingdecisionforest__max_depth": [1, 8]}, n_jobs=2, cv=2).fit(
        *table()
    )
    assert search.best_estimator_[-1].max_depth == 8


def test_a_new_process_finds_the_kernels_on_disk_and_can_fork():
    Classifier(2).fit(*table())
    script = """
import os, sys, threading
import numpy as np
from metriclab.estimators.forests import AlternatingDecisionForest, splitting

def fit():
    X = np.random.default_rng(0).normal(size=(2000, 4))
    return AlternatingDecisionForest(20, n_jobs=2).fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0)

assert fit() == 1 and threading.active_count() == 1 and "torch" not in sys.modules
assert splitting.split_nodes.stats.cache_hits and not splitting.split_nodes.stats.cache_misses
if hasattr(os, "fork"):
    if not os.fork():
        os._exit(int(fit() != 1))
    assert os.wait()[1] == 0
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
