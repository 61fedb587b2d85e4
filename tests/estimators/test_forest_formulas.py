"""The forests against plain NumPy written from the formulas."""

import numpy as np
import pytest
from scipy.special import xlogy

from metriclab.estimators.forests import (
    AlternatingDecisionForest,
    AlternatingRegressionForest,
    classification_objective,
)
from metriclab.estimators.forests.criteria import RIDGE
from metriclab.estimators.forests.margins import MAX_DENSE_CLASSES

LOSSES = {
    "exponential": lambda v: np.exp(-v),
    "logit": lambda v: np.log1p(np.exp(-v)),
    "hinge": lambda v: np.maximum(0, 1 - v),
    "savage": lambda v: 1 / (1 + np.exp(2 * v)) ** 2,
    "tangent": lambda v: (2 * np.arctan(v) - 1) ** 2,
}
DELTA = 0.4
PSEUDO_TARGETS = {"squared": lambda r: r, "absolute": np.sign, "huber": lambda r: np.clip(r, -DELTA, DELTA)}
STEPS = {
    "squared": lambda r: r.mean(0),
    "absolute": lambda r: np.median(r, 0),
    "huber": lambda r: np.median(r, 0) + np.clip(r - np.median(r, 0), -DELTA, DELTA).mean(0),
}
# On 0/1 columns, these settings try every possible test.
EXHAUSTIVE = {"n_estimators": 2, "max_depth": 4, "max_features": None, "pair_share": 0, "min_samples_leaf": 1}


def classes(n_rows, n_classes):
    rng = np.random.default_rng(0)
    y = np.sort(np.r_[np.arange(n_classes), rng.integers(n_classes, size=n_rows - n_classes)])
    return rng.normal(size=(n_classes, 11))[y] + 1.5 * rng.normal(size=(n_rows, 11)), y


def numbers(n_outputs):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 11))
    return X, 50 + X @ rng.normal(size=(11, n_outputs)) + rng.standard_t(3, size=(300, n_outputs))


def margins(forest, X, y, depth):
    p, own = forest.predict_proba(X, depth), np.eye(y.max() + 1, dtype=bool)[y]
    return p[own] - np.where(own, 0, p).max(axis=1)


def expected_weights(loss, v):
    slopes = np.abs(LOSSES[loss](v + 1e-6) - LOSSES[loss](v - 1e-6))
    weights = np.maximum(slopes, classification_objective.MIN_WEIGHT * slopes.mean())
    return weights / weights.sum()


def groups(ids):
    return [np.flatnonzero(ids == node) for node in np.unique(ids)]


def check_splits_are_best(forest, X, impurity_at):
    """`impurity_at(depth)` gives a function of rows. Also checks the importances that follow from it."""
    gains = np.zeros(X.shape[1])
    for depth in range(forest.depth_):
        impurity, children = impurity_at(depth), forest.apply(X, depth + 1)
        for tree, nodes in enumerate(forest.apply(X, depth).T):
            for rows in groups(nodes):
                if len(sides := groups(children[rows, tree])) == 2:
                    tests = [groups(column) for column in X[rows].T if np.ptp(column)]
                    least = min(sum(impurity(rows[side], rows) for side in test) for test in tests)
                    after = sum(impurity(rows[side], rows) for side in sides)
                    assert after == pytest.approx(least, rel=1e-4, abs=1e-5)
                    feature = forest._trees.tests["feature"][nodes[rows[0]]]
                    gains[feature] += impurity(rows, rows) - after
    assert forest.depth_ == 4
    np.testing.assert_allclose(forest.feature_importances_, gains / gains.sum(), atol=1e-3)


@pytest.fixture
def recorded_weights(monkeypatch):
    """(scaled margins, weights) before each depth."""
    seen, row_weights = [], classification_objective.row_weights

    def spy(loss, v):
        seen.append((v, row_weights(loss, v)))
        return seen[-1][1]

    monkeypatch.setattr(classification_objective, "row_weights", spy)
    return seen


@pytest.mark.parametrize("loss", LOSSES)
def test_weights_are_the_slope_of_the_loss_at_the_forests_margin(loss, recorded_weights):
    X, y = classes(300, 11)
    forest = AlternatingDecisionForest(7, 8, loss, margin_scale=2.9, random_state=0).fit(X, y)
    assert len(recorded_weights) == 8
    for depth, (_, weights) in enumerate(recorded_weights):
        expected = expected_weights(loss, 2.9 * margins(forest, X, y, depth))
        np.testing.assert_allclose(weights, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("n_classes", "tolerance"), [(2, 1e-5), (MAX_DENSE_CLASSES, 1e-5), (300, 1 / MAX_DENSE_CLASSES)]
)
def test_margins_for_few_and_many_classes(n_classes, tolerance, recorded_weights):
    X, y = classes(1200, n_classes)
    forest = AlternatingDecisionForest(20, 12, n_jobs=3, margin_scale=1, random_state=0).fit(X, y)
    for depth, (v, _) in enumerate(recorded_weights):
        np.testing.assert_allclose(v, margins(forest, X, y, depth), atol=tolerance)
    np.testing.assert_allclose(recorded_weights[11][0], margins(forest, X, y, 11), atol=1e-5)


def test_hinge_weights_that_are_all_zero_become_equal():
    np.testing.assert_allclose(classification_objective.row_weights("hinge", np.array([1.5, 2, 3, 3])), 0.25)


@pytest.mark.parametrize("alternating", [True, False])
@pytest.mark.parametrize("loss", ["exponential", "tangent"])
def test_splits_have_the_highest_weighted_information_gain(loss, alternating):
    X, y = classes(400, 4)
    X = (X > 0).astype(float)
    forest = AlternatingDecisionForest(loss=loss, alternating=alternating, random_state=0, **EXHAUSTIVE).fit(
        X, y
    )

    def impurity_at(depth):
        weights = expected_weights(loss, 3 * alternating * margins(forest, X, y, depth))

        def entropy(rows, _):
            totals = np.bincount(y[rows], weights[rows])
            return -xlogy(totals, totals / totals.sum()).sum()

        return entropy

    check_splits_are_best(forest, X, impurity_at)


@pytest.mark.parametrize("depth", [0, 2, 5, None])
def test_probabilities_are_the_mean_of_unweighted_class_fractions(depth):
    X, y = classes(200, 5)
    forest = AlternatingDecisionForest(6, 7, random_state=0).fit(X, y)
    expected = np.zeros((200, 5))
    for leaves in forest.apply(X, depth).T:
        for rows in groups(leaves):
            expected[rows] += np.bincount(y[rows], minlength=5) / len(rows) / 6
    np.testing.assert_allclose(forest.predict_proba(X, depth), expected)


@pytest.mark.parametrize("alternating", [True, False])
@pytest.mark.parametrize("loss", STEPS)
def test_a_childs_value_is_its_parents_plus_the_step(loss, alternating):
    X, y = numbers(2)
    forest = AlternatingRegressionForest(5, 9, loss, alternating, huber_delta=DELTA, random_state=0).fit(X, y)
    standard, values = (y - y.mean(0)) / y.std(0), np.zeros((5, 300, 2))
    for depth in range(forest.depth_ + 1):
        np.testing.assert_allclose(forest.predict(X, depth), y.mean(0) + y.std(0) * values.mean(0))
        parents, children, together = forest.apply(X, depth), forest.apply(X, depth + 1), values.mean(0)
        for tree in range(5):
            residuals = standard - (together if alternating else values[tree])
            for rows in groups(children[:, tree]):
                if children[rows[0], tree] != parents[rows[0], tree]:  # stopped leaves stay fixed
                    values[tree, rows] += STEPS[loss](residuals[rows])


@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize("criterion", ["variance", "gaussian"])
@pytest.mark.parametrize("loss", PSEUDO_TARGETS)
def test_splits_are_the_best_on_the_pseudo_targets(loss, criterion, n_outputs):
    X, y = numbers(n_outputs)
    X = (X > 0).astype(float)
    forest = AlternatingRegressionForest(loss=loss, criterion=criterion, huber_delta=DELTA, **EXHAUSTIVE)
    forest.set_params(n_estimators=1, random_state=0).fit(X, y)

    def impurity_at(depth):
        targets = PSEUDO_TARGETS[loss](np.round((y - forest.predict(X, depth)) / y.std(0), 9))

        def spread(rows, node):
            if criterion == "variance":
                return len(rows) * targets[rows].var(0).sum()
            ridge = RIDGE * targets[node].var(0).mean() * np.eye(n_outputs)
            return len(rows) / 2 * np.linalg.slogdet(np.cov(targets[rows].T, bias=True) + ridge)[1]

        return spread

    check_splits_are_best(forest, X, impurity_at)
