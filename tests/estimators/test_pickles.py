"""Users keep fitted estimators as pickles, which name these classes and attributes."""

import pickle
import pickletools

import numpy as np
import pytest

from metriclab.estimators import LMNN, AlternatingDecisionForest, AlternatingRegressionForest

FOREST = {"forests.coding Coding", "forests.trees Trees"}
TREES = "_coding knots heights _trees tests child level_ends depth_ _leaves"


@pytest.mark.parametrize(
    ("estimator", "classes", "attributes"),
    [
        (LMNN(), {"lmnn.estimator LMNN"}, "components_"),
        (
            AlternatingDecisionForest(2),
            {*FOREST, "forests.classifier AlternatingDecisionForest", "forests.shares LeafCounts"},
            f"{TREES} table classes_",
        ),
        (
            AlternatingRegressionForest(2),
            {*FOREST, "forests.regressor AlternatingRegressionForest"},
            f"{TREES} _mean _spread n_outputs_",
        ),
    ],
)
def test_pickles_keep_the_released_names(estimator, classes, attributes):
    estimator.set_params(random_state=0).fit(np.random.default_rng(0).normal(size=(30, 3)), np.arange(30) % 2)
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(estimator, 2)) if isinstance(text, str)}
    named = {text.removeprefix("metriclab.estimators.") for text in texts if text.startswith("metriclab.")}
    assert named == classes
    assert set(attributes.split()) <= texts
