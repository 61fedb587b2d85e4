"""Time the alternating forests beside scikit-learn's, and compare errors. See docs/benchmarks/forests.md."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble
from sklearn.base import BaseEstimator, is_classifier

from metriclab.estimators import AlternatingDecisionForest, AlternatingRegressionForest

Split = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]

CLASSIFIERS = {
    "alternating": AlternatingDecisionForest,
    "control": partial(AlternatingDecisionForest, alternating=False),
    "random forest": partial(ensemble.RandomForestClassifier, max_depth=25),
    "extra trees": partial(ensemble.ExtraTreesClassifier, max_depth=25),
}
REGRESSORS = {
    "alternating": AlternatingRegressionForest,
    "control": partial(AlternatingRegressionForest, alternating=False),
    "random forest": partial(ensemble.RandomForestRegressor, max_depth=25),
    "extra trees": partial(ensemble.ExtraTreesRegressor, max_depth=25),
}
# Name: (models, training rows, a function of all rows). No default was chosen on these tables.
SYNTHETIC = {
    "small": (CLASSIFIERS, 300, partial(datasets.make_classification, n_features=12, n_informative=5)),
    "long": (
        CLASSIFIERS,
        60_000,
        partial(datasets.make_classification, n_features=25, n_informative=12, flip_y=0.1),
    ),
    "long-regression": (REGRESSORS, 30_000, partial(datasets.make_friedman1, n_features=8, noise=0.5)),
    # scikit-learn's trees hold nodes × classes numbers, which would be over 100 GB here.
    "classes": (
        {"alternating": AlternatingDecisionForest},
        44_000,
        partial(datasets.make_blobs, n_features=512, centers=11_000, cluster_std=2),
    ),
}
TABLES = {"letter": CLASSIFIERS, "usps": CLASSIFIERS} | dict.fromkeys(
    ["abalone", "cpu_act", "concrete"], REGRESSORS
)


def load(case: str, tables: Path, seed: int) -> Split:
    """letter and usps have their standard split. The other tables hold out a random quarter for each seed."""
    if case == "usps":
        arrays = np.load(tables / "usps.npz")
        return arrays["x_train"], arrays["y_train"], arrays["x_test"], arrays["y_test"]
    if case in SYNTHETIC:
        _, rows, make = SYNTHETIC[case]
        X, y = make(rows + 11_000, random_state=100 + seed)
    else:
        frame = pd.read_csv(tables / f"{case}.csv")
        if case != "letter":
            frame = frame.sample(frac=1, random_state=100 + seed)
        rows = 16_000 if case == "letter" else len(frame) * 3 // 4
        X, y = pd.get_dummies(frame.iloc[:, :-1]).to_numpy(float), np.array(frame.iloc[:, -1].tolist())
    return X[:rows], y[:rows], X[rows:], y[rows:]


def measure(model: BaseEstimator, split: Split) -> tuple[float, float, float]:
    """(seconds to fit, seconds to predict, error in percent or RMSE)."""
    X, y, test, truth = split
    started = time.perf_counter()
    model.fit(X, y)
    fitted = time.perf_counter()
    predicted = model.predict(test)
    seconds = fitted - started, time.perf_counter() - fitted
    if is_classifier(model):
        return *seconds, 100 * np.mean(predicted != truth)
    return *seconds, np.sqrt(np.mean((predicted - truth) ** 2))


def compare(case: str, tables: Path, seeds: int, threads: int) -> None:
    models = TABLES.get(case) or SYNTHETIC[case][0]
    results = {name: [] for name in models}
    for seed in range(seeds):
        X, y, *_ = split = load(case, tables, seed)
        for name, make in models.items():
            make(n_estimators=2).fit(X[:400], y[:400]).predict(X[:1])  # Loads the compiled kernels.
            results[name].append(measure(make(n_estimators=100, n_jobs=threads, random_state=seed), split))
    ours = np.median(results["alternating"], axis=0)[0]
    for name, runs in results.items():
        (fit, predict, _), errors = np.median(runs, axis=0), np.array(runs)[:, 2]
        error = f"{errors.mean():.3f}" + (f" ± {errors.std(ddof=1):.3f}" if seeds > 1 else "")
        print(f"| {case} | {name} | {fit:.3f} | {fit / ours:.1f} | {predict:.3f} | {error} |", flush=True)


def time_compiling() -> None:
    for forest in AlternatingDecisionForest, AlternatingRegressionForest:
        script = (
            f"import time; from metriclab.estimators import {forest.__name__} as Forest\n"
            "X, start = [[x] for x in range(20)], time.perf_counter()\n"
            "Forest().fit(X, [0, 1] * 10).predict(X)\n"
            "print(f'{Forest.__name__}: first fit and predict in {time.perf_counter() - start:.1f} s')"
        )
        with tempfile.TemporaryDirectory() as cache:
            for _ in ("empty cache", "filled cache"):
                subprocess.run(
                    [sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*TABLES, *SYNTHETIC], default=list(TABLES))
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("METRICLAB_DATA", "."), help="holds tables/"
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--compile", action="store_true", help="time the first fit instead")
    args = parser.parse_args()
    if args.compile:
        time_compiling()
        return
    print("| Data | Forest | Fit, s | × ours | Predict, s | Error |\n|---|---|--:|--:|--:|--:|")
    for case in args.cases:
        compare(case, args.data / "tables", args.seeds, args.threads)


if __name__ == "__main__":
    main()
