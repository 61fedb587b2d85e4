import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_wine, make_friedman1

from metriclab.errors import InputError
from metriclab.estimators import LMNN, AlternatingDecisionForest, AlternatingRegressionForest


@pytest.mark.parametrize("size", [30, 1e9, -1e300])
@pytest.mark.parametrize("cells", [np.s_[:1], np.s_[:1, 7], np.s_[:5], np.s_[:5, 12]])
def test_lmnn_learns_what_the_other_rows_give(cells, size):
    X, y = load_wine(return_X_y=True)
    X[cells] = (X + size * X.std(axis=0))[cells]
    count = len(X[cells])
    model = LMNN(max_iter=5).fit(X, y)
    assert model.outliers_.tolist() == list(range(count))
    np.testing.assert_array_equal(model.components_, LMNN(max_iter=5).fit(X[count:], y[count:]).components_)


def test_rare_flags_sparse_amounts_and_a_far_class_are_no_outliers():
    X, y = load_wine(return_X_y=True)
    rows = np.arange(len(X))
    X[:6], y[:6] = X[:6] + 30 * X.std(axis=0), 3
    X = np.c_[X, rows == 20, (rows % 12 == 0) * 1e3 * rows]
    assert not len(LMNN(max_iter=0).fit(X, y).outliers_)


def test_a_small_class_of_missing_value_codes_is_left_out():
    X, y = load_wine(return_X_y=True)
    X[:6], y[:6] = 1e9, 3
    assert LMNN(max_iter=0).fit(X, y).outliers_.tolist() == list(range(6))


def test_a_heavy_tail_is_kept():
    X = np.random.default_rng(0).lognormal(sigma=1.5, size=(2000, 5))
    assert len(LMNN(max_iter=0).fit(X, np.arange(2000) % 2).outliers_) <= 2


def test_a_forest_is_robust_to_outlying_rows():
    X, y = load_wine(return_X_y=True)
    X[0], X[2] = 1e30, -1e9
    forest = AlternatingDecisionForest(30, random_state=0).fit(X[::2], y[::2])
    assert forest.score(X[1::2], y[1::2]) > 0.93


@pytest.mark.parametrize("size", [9999, -1e30])
def test_an_outlying_target_is_refused_or_clipped(size):
    X, y = make_friedman1(400, random_state=0)
    y[3] = size
    with pytest.raises(InputError, match="in row 3 "):
        AlternatingRegressionForest(10).fit(X, y)
    for loss in ("huber", "absolute"):
        forest = AlternatingRegressionForest(20, loss=loss, random_state=0).fit(X[:300], y[:300])
        assert forest.score(X[300:], y[300:]) > 0.7


def test_works_where_numba_can_write_nowhere():
    code = (
        "from numba.core.caching import CacheImpl; CacheImpl._locator_classes = []\n"
        "from metriclab.estimators import LMNN\n"
        "print(LMNN(max_iter=1).fit([[0], [1], [3], [4]], [0, 0, 1, 1]).components_.shape)"
    )
    env = os.environ | {"NUMBA_OPT": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=env).strip() == "(1, 1)"
