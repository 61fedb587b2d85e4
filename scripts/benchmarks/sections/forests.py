"""Fitting the alternating forests, beside scikit-learn's. The answer is the test error in %, or the RMSE."""

from functools import partial

import numpy as np
from sklearn import ensemble
from sklearn.base import BaseEstimator, is_classifier

from metriclab.estimators import AlternatingDecisionForest, AlternatingRegressionForest

from .. import peers
from ..harness import Bench, no_worse, script
from ..inputs import Split, fit_command, generated, table

REGRESSION = "abalone", "cpu_act", "concrete"
CLASSIFIERS = AlternatingDecisionForest, ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier
REGRESSORS = AlternatingRegressionForest, ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor


def check(split: Split, *models: BaseEstimator) -> str:
    misses = np.array([model.predict(split[2]) - split[3] for model in models])
    errors = 100 * (misses != 0).mean(1) if is_classifier(models[0]) else np.square(misses).mean(1) ** 0.5
    return no_worse(*errors)


def run(bench: Bench) -> None:
    splits = {name: table(bench, name) for name in ("letter", "usps", *REGRESSION)}
    splits = {"small": generated(300, 12, 2), **splits, "long": generated(30_000, 24, 4)}
    for name in ("small", "concrete") if bench.quick else splits:
        split, (ours, *theirs) = splits[name], REGRESSORS if name in REGRESSION else CLASSIFIERS
        (X, y, *_), shared = split, {"n_estimators": 100, "n_jobs": -1, "random_state": 0}
        ours(n_estimators=2).fit(X[:400], y[:400])  # loads the compiled kernels
        sides = {kind.__name__: partial(kind(max_depth=25, **shared).fit, X, y) for kind in theirs}
        work = f"{name}, {len(X):,} × {X.shape[1]}"
        bench.compare(work, partial(ours(**shared).fit, X, y), sides, partial(check, split))
        if name in ("small", "letter"):
            own, *files = fit_command(bench, "adf", split)
            peer = {"ExtraTreesClassifier": script(peers.forest, *files)}
            bench.compare(f"`metriclab fit adf`, {name}", own, peer, no_worse, turns=2)
