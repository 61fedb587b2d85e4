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
    if isinstance(answer, float):  # the command has scored itself
        return answer
    (X, y, test, truth), matrix = split, np.transpose(getattr(answer, "components_", answer))
    return 100 * (
        1 - KNeighborsClassifier(3, algorithm="brute").fit(X @ matrix, y).score(test @ matrix, truth)
    )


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
    splits = {
        "generated": generated(2_000, 32, 5),
        "letter": table(bench, "letter"),
        "usps": table(bench, "usps"),
    }
    LMNN().fit(*generated(50, 8, 2)[:2])  # loads the compiled kernels
    for name, settings, solvers in CASES[: 1 if bench.quick else None]:
        X, y, *_ = split = splits[name]
        own, train, _ = fit_command(bench, "lmnn", split)
        found = {
            solver: partial(script, peers.lmnn, solver, train, python=python)
            for solver in solvers
            if (python := bench.pythons[solver])
        }
        work = f"{name}, {len(X):,} × {X.shape[1]}" + ", 10 passes of 10 iterations" * bool(settings)
        sides = {solver: partial(fit_alone, make()) for solver, make in found.items()}
        bench.compare(work, partial(LMNN(random_state=0, **settings).fit, X, y), sides, partial(check, split))
        if name == "generated":
            sides = {solver: make(read=lambda answer: answer[0]) for solver, make in found.items()}
            bench.compare(f"`metriclab fit lmnn`, {name}", own, sides, partial(check, split), turns=2)
