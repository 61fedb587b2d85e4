"""LMNN beside PyLMNN and mlpack, each in its own environment. The answer is the 3-NN test error."""

from functools import partial

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from metriclab.estimators import LMNN

from .. import peers
from ..harness import Absent, Bench, Side, Timed, no_worse, script
from ..inputs import Split, fit_command, generated, table

CASES = [
    ("generated", {}, ["pylmnn", "mlpack"]),
    ("letter", {}, ["pylmnn"]),
    ("letter", {"n_passes": 10, "max_iter": 10}, ["mlpack"]),
    ("usps", {}, ["pylmnn"]),
]


def error(split: Split, answer: object) -> float:
    (X, y, test, truth), matrix = split, np.transpose(getattr(answer, "components_", answer))
    model = KNeighborsClassifier(3, algorithm="brute").fit(X @ matrix, y)
    return 100 * (1 - model.score(test @ matrix, truth))


def check(split: Split, ours: object, theirs: list) -> str:
    return no_worse(error(split, ours), error(split, theirs))


def fit_alone(side: Side) -> Timed:
    whole = side()
    return Timed(whole.answer[0], whole.answer[1:], whole.memory)


def run(bench: Bench) -> None:
    absent = [f"{name} has no interpreter (--{name})" for name, python in bench.pythons.items() if not python]
    if len(absent) == len(bench.pythons):
        raise Absent(" and ".join(absent))
    bench.notes += [f"Skipped: {reason}." for reason in absent]
    LMNN().fit(*generated(50, 8, 2)[:2])  # loads the compiled kernels
    for name, settings, solvers in CASES[: 1 if bench.quick else None]:
        X, y, *_ = split = generated(2_000, 32, 5) if name == "generated" else table(bench, name)
        own, train, _ = fit_command(bench, "lmnn", split)
        pythons = {solver: python for solver in solvers if (python := bench.pythons[solver])}
        found = {solver: script(peers.lmnn, solver, train, python=path) for solver, path in pythons.items()}
        work = f"{name}, {len(X):,} × {X.shape[1]}" + ", 10 passes of 10 iterations" * bool(settings)
        sides = {solver: partial(fit_alone, side) for solver, side in found.items()}
        bench.compare(work, partial(LMNN(random_state=0, **settings).fit, X, y), sides, partial(check, split))
        if name == "generated":
            scored = lambda ours, theirs, split=split: no_worse(ours, error(split, theirs[0]))  # noqa: E731
            bench.compare(f"`metriclab fit lmnn`, {name}", own, found, scored, turns=2)
