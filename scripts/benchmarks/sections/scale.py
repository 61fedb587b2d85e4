"""Inputs that no peer can hold, for their time and memory. They take about 10 minutes."""

from functools import partial

from sklearn.datasets import make_blobs

from metriclab import evaluate
from metriclab.estimators import LMNN, AlternatingDecisionForest

from ..harness import Bench
from ..inputs import generated
from .evaluation import clusters

OPT_IN = True


def run(bench: Bench) -> None:
    alone, cut = partial(bench.compare, peers={}, check=None, turns=1), 100 if bench.quick else 1
    for rows, classes, dim, noise in (120_000 // cut, 6, 512, 4.0), (605_020 // cut, 113_160 // cut, 32, 0.8):
        data = clusters(rows, classes, dim, noise)
        alone(f"Evaluation, {rows:,} × {dim}, {classes:,} classes", partial(evaluate, *data))
    X, y, *_ = generated(100_000 // cut, 64, 10)
    alone(f"LMNN, {len(X):,} × 64", partial(LMNN(random_state=0).fit, X, y))
    X, y = make_blobs(44_000 // cut, 512, centers=11_000 // cut, cluster_std=2, random_state=0)
    alone(f"Forest, {len(X):,} × 512, 4 rows a class", partial(AlternatingDecisionForest().fit, X, y))
