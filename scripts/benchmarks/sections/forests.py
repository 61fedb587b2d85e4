"""Fitting the alternating forests, beside scikit-learn's. The answer is the test error in %, or the RMSE."""

from functools import partial

import numpy as np
from sklearn import ensemble
from sklearn.base import BaseEstimator, is_classifier

from metriclab.estimators import AlternatingDecisionForest, AlternatingRegressionForest

from .. import peers
from ..harness import Bench, no_worse, script
from ..inputs import Split, fit_command, generated, table

CLASSIFIERS = AlternatingDecisionForest, ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier
REGRESSORS = AlternatingRegressionForest, ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor


def error(split: Split, model: BaseEstimator) -> float:
    predicted, truth = model.predict(split[2]), split[3]
    return (
        100 * np.mean(predicted != truth)
        if is_classifier(model)
        else np.mean((predicted - truth) ** 2) ** 0.5
    )


def run(bench: Bench) -> None:
    cases = [
        ("small", generated(300, 12, 2), CLASSIFIERS),
        ("concrete", table(bench, "concrete"), REGRESSORS),
    ]
    if not bench.quick:
        cases += [(name, table(bench, name), REGRESSORS) for name in ("abalone", "cpu_act")]
        cases += [(name, table(bench, name), CLASSIFIERS) for name in ("letter", "usps")]
        cases += [("long", generated(30_000, 24, 4), CLASSIFIERS)]
    for name, split, (ours, *theirs) in cases:
        (X, y, *_), shared = split, {"n_estimators": 100, "n_jobs": -1, "random_state": 0}
        ours(n_estimators=2).fit(X[:400], y[:400])  # loads the compiled kernels
        sides = {kind.__name__: partial(kind(max_depth=25, **shared).fit, X, y) for kind in theirs}
        check = lambda *models, split=split: no_worse(*(error(split, model) for model in models))  # noqa: E731
        bench.compare(f"{name}, {len(X):,} × {X.shape[1]}", partial(ours(**shared).fit, X, y), sides, check)
        if name in ("small", "letter"):
            own, *files = fit_command(bench, "adf", split)
            peer = {"ExtraTreesClassifier": script(peers.forest, *files)}
            bench.compare(f"`metriclab fit adf`, {name}", own, peer, no_worse, turns=2)
