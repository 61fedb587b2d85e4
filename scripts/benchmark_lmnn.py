"""Time LMNN beside PyLMNN and mlpack, and compare 3-NN test errors. See docs/benchmarks/lmnn.md.

Each fit runs in a process of its own, this file again under the peer's interpreter, and only `fit` is timed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

Fit = Callable[[np.ndarray, np.ndarray], np.ndarray]
Split = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def metriclab(**settings: float) -> Fit:
    from metriclab.estimators import LMNN

    LMNN().fit(
        np.random.default_rng(0).normal(size=(20, 2)), np.arange(20) % 2
    )  # Loads the compiled kernels.
    return lambda X, y: LMNN(random_state=0, **settings).fit(X, y).components_


def pylmnn() -> Fit:
    # Imported for a tuner that is not used here, and no longer installable.
    sys.modules["GPyOpt"] = types.ModuleType("GPyOpt")
    sys.modules["GPyOpt.methods"] = types.SimpleNamespace(BayesianOptimization=None)
    from pylmnn import LargeMarginNearestNeighbor

    model = LargeMarginNearestNeighbor(n_neighbors=3, max_iter=50, random_state=0, n_jobs=-1)
    return lambda X, y: model.fit(X, y).components_


def mlpack() -> Fit:
    from mlpack import lmnn

    return lambda X, y: lmnn(input_=X, labels=y, k=3, optimizer="lbfgs", max_iterations=50, seed=1)["output"]


SOLVERS: dict[str, Callable[[], Fit]] = {
    "metriclab": metriclab,
    "metriclab, 10 passes": partial(metriclab, n_passes=10, max_iter=10),
    "metriclab, 10 passes, mu 0.95": partial(metriclab, n_passes=10, max_iter=10, mu=0.95),
    "metriclab, 512 wide": partial(metriclab, n_components=512),
    "pylmnn": pylmnn,
    "mlpack": mlpack,
}
CASES = {
    "letter": ["metriclab", "metriclab, 10 passes", "metriclab, 10 passes, mu 0.95", "pylmnn", "mlpack"],
    "usps": ["metriclab", "pylmnn"],
    "small": ["metriclab", "pylmnn", "mlpack"],
    "wide": ["metriclab, 512 wide"],
    "long": ["metriclab"],
}
SYNTHETIC = {"small": (2_000, 32, 5), "wide": (8_000, 2_048, 80), "long": (100_000, 64, 10)}


def load(case: str, tables: Path) -> Split:
    if case == "usps":
        arrays = np.load(tables / "usps.npz")
        return arrays["x_train"].astype(float), arrays["y_train"], arrays["x_test"], arrays["y_test"]
    if case == "letter":
        cells = np.loadtxt(tables / "letter.csv", dtype=str, delimiter=",", skiprows=1)
        rows, X, y = 16_000, cells[:, :-1].astype(float), np.unique(cells[:, -1], return_inverse=True)[1]
    else:
        from sklearn.datasets import make_classification

        rows, width, classes = SYNTHETIC[case]
        X, y = make_classification(
            rows + 2_000, width, n_informative=width // 4, n_classes=classes, class_sep=2, random_state=0
        )
    return X[:rows], y[:rows], X[rows:], y[rows:]


def fit_here(solver: str, folder: Path) -> None:
    fit = SOLVERS[solver]()
    X, y = np.load(folder / "X.npy"), np.load(folder / "y.npy")
    start = time.perf_counter()
    components = fit(X, y)
    seconds = time.perf_counter() - start
    # Linux only. getrusage would count the memory of the process that started this one.
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    np.savez(folder / "result.npz", components=components, seconds=seconds, peak=peak)


def error(components: np.ndarray, split: Split) -> float:
    from sklearn.neighbors import KNeighborsClassifier

    X, y, test, truth = split
    return 1 - KNeighborsClassifier(3, algorithm="brute").fit(X @ components.T, y).score(
        test @ components.T, truth
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("METRICLAB_DATA", "."), help="holds tables/"
    )
    parser.add_argument("--pylmnn", metavar="PYTHON", help="an interpreter that has PyLMNN")
    parser.add_argument("--mlpack", metavar="PYTHON", help="an interpreter that has mlpack")
    parser.add_argument("--fit", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.fit:
        fit_here(args.fit[0], Path(args.fit[1]))
        return

    print("| Data | Solver | Seconds | 3-NN error | Peak MB |\n|---|---|---|---|---|")
    for case in args.cases:
        split = load(case, args.data / "tables")
        print(f"| {case} | Euclidean | | {error(np.eye(split[0].shape[1]), split):.2%} | |", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder, "X.npy"), split[0])
            np.save(Path(folder, "y.npy"), split[1])
            for solver in CASES[case]:
                if python := getattr(args, solver, sys.executable):
                    subprocess.run([python, __file__, "--fit", solver, folder], check=True, stdout=sys.stderr)
                    with np.load(Path(folder, "result.npz")) as result:
                        figures = f"{result['seconds']:.2f} | {error(result['components'], split):.2%}"
                        print(f"| {case} | {solver} | {figures} | {result['peak'] / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
