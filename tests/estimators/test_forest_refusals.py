"""Bad settings and tables."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError

from metriclab.errors import InputError
from metriclab.estimators.forests import AlternatingDecisionForest as Classifier
from metriclab.estimators.forests import AlternatingRegressionForest as Regressor

both = pytest.mark.parametrize("Forest", [Classifier, Regressor])


def table():
    return load_wine(return_X_y=True)


@both
@pytest.mark.parametrize(
    "setting",
    [
        {"n_estimators": 0},
        {"n_estimators": 2.5},
        {"n_estimators": 10**8},
        {"max_depth": 0},
        {"loss": "l2"},
        {"alternating": "no"},
        {"max_features": 1.5},
        {"max_features": "half"},
        {"max_features": 0},
        {"n_thresholds": True},
        {"pair_share": np.nan},
        {"min_samples_split": 1},
        {"min_samples_leaf": 0.1},
        {"n_jobs": 0},
        {"random_state": "seven"},
    ],
    ids=str,
)
def test_bad_settings_are_named(Forest, setting):
    forest = Forest(**setting)
    with pytest.raises(InputError, match=next(iter(setting))):
        forest.fit(*table())
    with pytest.raises(NotFittedError):
        forest.predict(table()[0])


def test_settings_of_one_forest_are_checked():
    with pytest.raises(InputError, match="Did you mean 'gaussian'"):
        Regressor(criterion="gauss").fit(*table())
    with pytest.raises(InputError, match="huber_delta"):
        Regressor(huber_delta=0).fit(*table())
    with pytest.raises(InputError, match="margin_scale"):
        Classifier(margin_scale=np.inf).fit(*table())


@both
def test_bad_tables_are_refused(Forest):
    X, y = table()
    forest = Forest(2).fit(X, y)
    with pytest.raises(InputError, match="5 features"):
        forest.predict(X[:, :5])
    with pytest.raises(InputError, match="depth"):
        forest.predict(X, depth=-1)
    with pytest.raises(InputError, match="NaN"):
        Forest(2).fit(X, np.where(y, y, np.nan))
    with pytest.raises(InputError):
        Forest(2).fit(X, ["a", None] * 89)
    with pytest.raises(InputError, match="y is blank or NaN in row 1 "):
        Forest(2).fit(X, pd.Series(["1", None] * 89, dtype="string"))
    with pytest.raises(InputError, match="Encode text"):
        Forest(2).fit(pd.DataFrame({"colour": ["red", "blue"] * 89}), y)
    X[17, 2] = np.nan
    for use in forest.predict, lambda X: Forest(2).fit(X, y):
        with pytest.raises(InputError, match="NaN in row 17, column 2"):
            use(X)


@both
def test_a_failed_refit_leaves_no_model_that_reads_the_wrong_columns(Forest):
    X, y = table()
    forest = Forest(2).fit(X, y)
    with pytest.raises(InputError):
        forest.set_params(max_depth=0).fit(X[:, :2], y)
    with pytest.raises(NotFittedError):
        forest.predict(X[:, :2])
